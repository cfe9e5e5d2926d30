//! The listeners of a real server: its APIs, bad input, the standard services and metrics.

use bytes::Bytes;
use h2::{
    SendStream,
    client::{ResponseFuture, SendRequest},
};
use rustix::process::Signal;
use tokio::net::TcpStream;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use weirgate::api::frame;
use weirgate_proto::{
    envoy::{self, RateLimitRequest},
    v1::{self, AdjustRequest, ShouldRateLimitRequest},
};

use crate::support::{
    http,
    redis::Redis,
    requests::{call, descriptor, is_ok, permit, remaining, request},
    server::Server,
    world::{per_key, rules},
};

#[test]
fn both_apis_share_one_engine() {
    let server = Server::start(
        &rules(&["name: r, per: key, limit: 9/hour", "name: busy, per: job, limit: 1, algorithm: concurrency"]),
        &[],
    );
    let plain = ShouldRateLimitRequest { key: "a".into(), ..Default::default() };
    assert_eq!(server.decide(plain).unwrap().remaining, 8, "an absent cost is 1");
    assert_eq!(remaining(&server.envoy(request([descriptor("key=a")])).unwrap()), [7]);
    let taken = permit("job=j", &server.ask("job=j").permit);
    server.runtime.block_on(async {
        let mut client = server.client();
        let adjust = AdjustRequest { key: "a".into(), cost: Some(5), ..Default::default() };
        assert_eq!(client.adjust(adjust).await.unwrap().get_ref().remaining, 2);
        assert!(client.renew(taken.clone()).await.unwrap().get_ref().renewed);
        assert!(client.release(taken.clone()).await.unwrap().get_ref().released);
        assert!(!client.renew(taken).await.unwrap().get_ref().renewed);
    });
}

#[test]
fn bad_input_gets_a_clear_error_and_changes_nothing() {
    let redis = Redis::start();
    let server = Server::on_redis(&rules(&["name: all, limit: 9/hour"]), &redis);
    let many: String = (0..65).map(|index| format!("a{index}=x ")).collect();
    let with = |change: fn(&mut ShouldRateLimitRequest)| {
        let mut request = call("key=a", 1);
        change(&mut request);
        request
    };
    for (request, code, reason) in [
        (call("", 1), Code::InvalidArgument, "no key and no attributes"),
        (with(|request| request.domain = "typo".into()), Code::NotFound, "unknown domain"),
        (with(|request| request.key = "b".into()), Code::InvalidArgument, "differ"),
        (with(|request| request.max_delay = "-1s".parse().ok()), Code::InvalidArgument, "negative"),
        (call(&many, 1), Code::InvalidArgument, "at most 64 attributes"),
        (call(&many.replace('x', &"x".repeat(100)), 1), Code::InvalidArgument, "at most 64 attributes"),
        (call(&format!("key={}", "x".repeat(3 << 20)), 1), Code::ResourceExhausted, "1 MiB"),
    ] {
        let status = server.decide(request).unwrap_err();
        assert!(status.code() == code && status.message().contains(reason), "{status:?}");
    }
    server.runtime.block_on(async {
        let no_cost = AdjustRequest { key: "a".into(), ..Default::default() };
        assert!(server.client().adjust(no_cost).await.unwrap_err().message().contains("cost is required"));
        assert!(
            server.client().release(permit("key=a", "")).await.unwrap_err().message().contains("permit is required")
        );
    });

    // Envoy would allow a request whose check fails.
    for (descriptors, reason) in [
        (vec![descriptor("key=a"); 257], "256 descriptors"),
        (vec![descriptor(""); 100_000], "256 descriptors"),
        (vec![descriptor(&many)], "64 entries"),
        (vec![descriptor(&many); 200], "64 entries"),
        (vec![descriptor(&format!("key={}", "x".repeat(1 << 20)))], "1 MiB"),
    ] {
        let response = server.envoy(request(descriptors)).unwrap();
        assert!(!is_ok(&response) && String::from_utf8_lossy(&response.raw_body).contains(reason), "{response:?}");
    }
    assert_eq!(server.envoy(request([])).unwrap_err().code(), Code::InvalidArgument);
    let unknown = server.envoy(RateLimitRequest { domain: "ty\npo".into(), ..request([descriptor("key=a")]) }).unwrap();
    assert!(is_ok(&unknown) && unknown.statuses.len() == 1);
    assert_eq!(server.metric("weirgate_unknown_domain_total"), 2.0);
    server.wait_for_log("unknown domain");

    assert_eq!(redis.keys(), [""; 0]);
    assert_eq!(server.ask(&format!("key={}", "x".repeat(1_000_000))).remaining, 8);
    let most = descriptor(many.split_once(' ').unwrap().1);
    assert_eq!(remaining(&server.envoy(request(vec![most; 256])).unwrap()), [7; 256]);
}

async fn connect(server: &Server) -> SendRequest<Bytes> {
    let (client, connection) = h2::client::handshake(TcpStream::connect(&server.grpc).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Starts a request with these chunks of its body.
fn send(client: &mut SendRequest<Bytes>, path: &str, chunks: &[&[u8]]) -> (ResponseFuture, SendStream<Bytes>) {
    let head = ::http::Request::post(format!("http://test{path}")).header("content-type", "application/grpc");
    let (response, mut body) = client.send_request(head.body(()).unwrap(), false).unwrap();
    chunks.iter().for_each(|chunk| body.send_data(Bytes::copy_from_slice(chunk), false).unwrap());
    (response, body)
}

async fn status(response: ResponseFuture) -> Code {
    let (head, mut body) = response.await.unwrap().into_parts();
    if let Some(code) = head.headers.get("grpc-status") {
        return Code::from_bytes(code.as_bytes());
    }
    while body.data().await.is_some() {}
    Code::from_bytes(body.trailers().await.unwrap().unwrap()["grpc-status"].as_bytes())
}

fn raw_status(server: &Server, path: &str, chunks: &[&[u8]]) -> Code {
    server.runtime.block_on(async {
        let (response, mut body) = send(&mut connect(server).await, path, chunks);
        body.send_data(Bytes::new(), true).unwrap();
        status(response).await
    })
}

#[test]
fn a_request_holds_exactly_one_whole_message() {
    let server = Server::start(&per_key("limit: 9/hour"), &[]);
    let message = frame(&call("key=a", 1));
    let status = |chunks: &[&[u8]]| raw_status(&server, v1::SHOULD_RATE_LIMIT, chunks);
    assert_eq!(status(&message.chunks(1).collect::<Vec<_>>()), Code::Ok);
    let malformed: [&[&[u8]]; 5] =
        [&[], &[&message[..3]], &[&message[..8]], &[&message, &message], &[b"\0\0\0\0\x02\xff\xff"]];
    assert_eq!(malformed.map(status), [Code::InvalidArgument; 5]);
    assert_eq!(status(&[b"\x01\0\0\0\0"]), Code::Unimplemented);
    for path in ["/", "/weirgate.v1.RateLimiter/Other", "/grpc.health.v1.Health/Other"] {
        assert_eq!(raw_status(&server, path, &[&message]), Code::Unimplemented);
    }
    assert_eq!(server.look("key=a").remaining, 8);
}

#[test]
fn reflection_describes_both_apis() {
    let server = Server::start("rules: []", &[]);
    let questions =
        [MessageRequest::ListServices(String::new()), MessageRequest::FileContainingSymbol(v1::SERVICE.into())];
    let questions =
        questions.map(|question| ServerReflectionRequest { host: String::new(), message_request: Some(question) });
    server.runtime.block_on(async {
        let mut client = ServerReflectionClient::new(server.channel.clone());
        let mut answers = client.server_reflection_info(tokio_stream::iter(questions)).await.unwrap().into_inner();
        let mut next = async || answers.message().await.unwrap().map(|answer| answer.message_response.unwrap());
        let Some(MessageResponse::ListServicesResponse(list)) = next().await else { panic!("no list of services") };
        assert!(
            [v1::SERVICE, envoy::SERVICE].iter().all(|name| list.service.iter().any(|service| service.name == *name))
        );
        assert!(matches!(next().await, Some(MessageResponse::FileDescriptorResponse(_))));
        assert_eq!(next().await, None);
    });
}

#[test]
fn health_turns_on_sigterm_and_an_open_stream_does_not_hold_the_exit() {
    let mut server = Server::start("rules: []", &["--drain-delay=1h"]);
    let status_of = |path| http::get(&server.http, path, b"").status;
    assert_eq!(["/healthz", "/readyz", "/other"].map(status_of), [200, 200, 404]);
    let _silent = std::net::TcpStream::connect(&server.grpc).unwrap();
    let _watch = server.runtime.block_on(async {
        let mut client = HealthClient::new(server.channel.clone());
        let of = |service: &str| HealthCheckRequest { service: service.into() };
        for service in ["", v1::SERVICE, envoy::SERVICE] {
            assert_eq!(client.check(of(service)).await.unwrap().get_ref().status(), ServingStatus::Serving);
        }
        assert_eq!(client.check(of("other")).await.unwrap_err().code(), Code::NotFound);
        let mut watch = client.watch(of("")).await.unwrap().into_inner();
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
        server.process.signal(Signal::TERM);
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
        watch
    });
    crate::support::wait_until("unready", || status_of("/readyz") == 503);
    server.process.signal(Signal::TERM);
    assert!(server.process.wait_for_exit().success());
}

#[test]
fn metrics_have_fixed_names_escaped_labels_and_seconds() {
    let server = Server::start(
        &rules(&[r#"name: 'host=api.example.test/"v1"', when: {host: api.example.test}, limit: 9/s"#]),
        &[],
    );
    let started = std::time::Instant::now();
    server.ask("host=api.example.test");
    let took = started.elapsed().as_secs_f64();
    let allowed = r#"weirgate_decisions_total{domain="default",rule="host=api.example.test/\"v1\"",result="allowed"}"#;
    assert_eq!((server.metric(allowed), server.metric(r#"weirgate_decision_seconds_bucket{le="+Inf"}"#)), (1.0, 1.0));
    assert!((1e-9..took).contains(&server.metric("weirgate_decision_seconds_sum")));
    assert!(
        server.metrics().lines().all(|line| line.is_empty() || line.starts_with("# ") || line.starts_with("weirgate_"))
    );
}
