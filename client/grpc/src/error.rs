//! What can go wrong, and what a failure proves about its call.

use std::{error::Error as StdError, iter};

use tonic::{Code, Status};

/// Why there is no decision. A denial is not an error.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An address or the TLS settings cannot be used.
    #[error("{0}")]
    Config(String),
    /// The call is wrong: its domain is unknown, say. [`OnUnreachable`](crate::OnUnreachable) never hides this.
    #[error("Weirgate rejected the call ({:?}): {}", .0.code(), .0.message())]
    Rejected(Status),
    /// No answer came in time, or the server could not decide. The call may have been charged.
    #[error("Weirgate is unreachable: {}", .0.message())]
    Unreachable(Status),
    /// The Tokio runtime on which the client made its first call has shut down.
    #[error("the client's runtime has shut down")]
    Stopped,
}

impl Error {
    pub(crate) fn timed_out() -> Self {
        Self::Unreachable(Status::deadline_exceeded("no answer came before the deadline"))
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        use Code::{Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
        // A proxy in between reports its own trouble with these too.
        let is_outage = matches!(status.code(), Unavailable | DeadlineExceeded | Cancelled | Unknown | Internal);
        if is_outage || is_transport_failure(&status) { Self::Unreachable(status) } else { Self::Rejected(status) }
    }
}

pub(crate) fn causes(status: &Status) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    iter::successors(status.source(), |&error| error.source())
}

/// A status that came over the wire has no source.
pub(crate) fn is_transport_failure(status: &Status) -> bool {
    status.source().is_some()
}

/// Whether the server is known not to have acted on the call.
///
/// hyper cancels only requests whose message it has not written. In HTTP/2, a refused stream, and one that a GOAWAY
/// cuts off, were not processed (RFC 9113, section 8.7).
pub(crate) fn was_never_processed(status: &Status) -> bool {
    let was_refused = |error: &h2::Error| {
        error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    };
    causes(status).any(|error| {
        error.downcast_ref().is_some_and(hyper::Error::is_canceled) || error.downcast_ref().is_some_and(was_refused)
    })
}
