//! gRPC health and reflection: tonic's services, bridged onto an h2 stream.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use h2::{RecvStream, SendStream, server::SendResponse};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::timeout;
use tonic::{Status, body::Body, server::NamedService};
use tonic_health::{
    ServingStatus,
    pb::health_server::{self, HealthServer},
    server::{HealthReporter, HealthService},
};
use tower::{Service, ServiceExt, util::BoxCloneSyncService};
use weirgate_proto as proto;

use super::{
    Readiness, STALL_TIMEOUT,
    backlog::{Link, Reply, WAITING_CALL_BYTES},
    grpc::WINDOW_BYTES,
    unary,
};

/// These services' requests hold only a name.
const MAX_REQUEST_BYTES: usize = 4 << 10;

type Route = (&'static str, BoxCloneSyncService<Request<Incoming>, Response<Body>, Infallible>);

#[derive(Clone)]
pub struct StandardServices {
    routes: Arc<[Route]>,
}

impl StandardServices {
    pub async fn new(mut health_names: Vec<String>, readiness: Readiness) -> anyhow::Result<Self> {
        let health = HealthReporter::new();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let checker = HealthServer::new(HealthService::from_health_reporter(health.clone()));
        let routes = [
            route(checker.max_decoding_message_size(MAX_REQUEST_BYTES)),
            route(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES)),
            route(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES)),
        ];
        health_names.extend(["", proto::v1::SERVICE, proto::envoy::SERVICE].map(String::from));
        let mut is_ready = readiness.is_ready();
        report(&health, &health_names, is_ready).await;
        tokio::spawn(async move {
            loop {
                readiness.changed_from(is_ready).await;
                is_ready = !is_ready;
                report(&health, &health_names, is_ready).await;
            }
        });
        Ok(Self { routes: routes.into() })
    }
}

/// Fails only if the caller has gone.
pub async fn serve(
    link: Arc<Link>,
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Reply>,
) -> Result<(), h2::Error> {
    let name = request.uri().path().split('/').nth(1);
    let route = link.services.standard.routes.iter().find(|(route, _)| Some(*route) == name);
    // Reflection stops reading while its replies wait, and h2 then holds up to a window of its requests.
    let may_fill_window = route.is_some_and(|(route, _)| *route != health_server::SERVICE_NAME);
    let _waiting = link.wait(if may_fill_window { WINDOW_BYTES as usize } else { WAITING_CALL_BYTES });
    let response = match route {
        Some((_, service)) => {
            // These services read no header, and would keep them all while a message stalls.
            *request.headers_mut() = HeaderMap::new();
            let response = timeout(STALL_TIMEOUT, service.clone().oneshot(request.map(Incoming))).await;
            response.map_or_else(|_| unary::late().into_http(), |Ok(response)| response)
        }
        None => Status::unimplemented("unknown service or method").into_http(),
    };
    let (head, body) = response.into_parts();
    let is_empty = http_body::Body::is_end_stream(&body);
    let stream = respond.send_response(Response::from_parts(head, ()), is_empty)?;
    if is_empty { Ok(()) } else { send_body(&link, body, stream).await }
}

async fn report(health: &HealthReporter, names: &[String], is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in names {
        health.set_service_status(name, status).await;
    }
}

fn route<S>(service: S) -> Route
where
    S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: NamedService + Clone + Send + Sync + 'static,
{
    (S::NAME, BoxCloneSyncService::new(service))
}

async fn send_body(link: &Arc<Link>, mut body: Body, mut stream: SendStream<Reply>) -> Result<(), h2::Error> {
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            reason = poll_fn(|context| stream.poll_reset(context)) => return Err(reason?.into()),
        };
        let Some(Ok(frame)) = frame else { return stream.send_data(link.clone().reply(Bytes::new()), true) };
        match frame.into_data() {
            Ok(data) => {
                let data = link.clone().reply(data);
                // Waiting for the caller to read keeps h2 from buffering a stream of replies without bound.
                stream.reserve_capacity(1);
                while stream.capacity() == 0 {
                    poll_fn(|context| stream.poll_capacity(context)).await.ok_or(h2::Reason::CANCEL)??;
                }
                stream.send_data(data, false)?;
            }
            Err(trailers) => return stream.send_trailers(trailers.into_trailers().unwrap_or_default()),
        }
    }
}

struct Incoming(RecvStream);

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let chunk = std::task::ready!(self.0.poll_data(context));
        Poll::Ready(chunk.map(|chunk| {
            let chunk = chunk?;
            self.0.flow_control().release_capacity(chunk.len())?;
            Ok(Frame::data(chunk))
        }))
    }
}
