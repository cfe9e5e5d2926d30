//! Reads no more of a gRPC reply than whether it allows.

use prost::Message;

use super::report::Answers;

/// Both unary replies begin with field 1 set to 1 if the call is allowed.
pub fn unary(message: &[u8]) -> Answers {
    Answers::one(Some(message.starts_with(&[8, 1])))
}

#[derive(Message)]
struct Batch {
    #[prost(message, repeated, tag = "1")]
    answers: Vec<Answer>,
}

#[derive(Message)]
struct Answer {
    #[prost(message, optional, tag = "1")]
    decision: Option<Decision>,
}

#[derive(Message)]
struct Decision {
    #[prost(bool, tag = "1")]
    allowed: bool,
}

pub fn batch(message: &[u8]) -> Answers {
    let Ok(Batch { answers }) = Batch::decode(message) else { return Answers::one(None) };
    let each = answers.into_iter().map(|answer| Answers::one(answer.decision.map(|decision| decision.allowed)));
    each.fold(Answers::default(), Answers::plus)
}
