//! The HTTP listener.

use super::{ask, connect, listening, plain, wire::*};
use crate::support::{series, wait_until};

#[test]
fn one_connection_carries_many_requests_and_pipelined_ones() {
    let server = listening(&[]);
    let mut http = Http1::connect(&server.http);
    for _ in 0..20 {
        let answer = http.send(&check(1)).answer();
        assert_eq!((answer.status, answer.is_last), (200, false));
    }
    http.send(&[check(1), get("/other"), check(500_000)].concat());
    assert_eq!([(); 3].map(|()| http.answer().status), [200, 404, 200]);
    let chunked = check_head("transfer-encoding: chunked") + "7\r\n{\"key\":\r\n4\r\n\"a\"}\r\n0\r\n\r\n";
    assert_eq!(http.status(&chunked), 200);
    assert_eq!(ask(&plain(&server.grpc)).unwrap().remaining, super::LIMIT - 23);
}

#[test]
fn a_request_past_a_limit_is_told_so_even_while_it_is_still_being_sent() {
    let server = listening(&[]);
    let chunks = format!("10000\r\n{}\r\n", "a".repeat(0x10000)).repeat(17);
    for request in
        [check(8 << 20), check_head("content-length: 99999999999"), check_head("transfer-encoding: chunked") + &chunks]
    {
        let answer = Http1::connect(&server.http).send(&request).answer();
        assert!(answer.status == 413 && answer.is_last && answer.body.contains("1 MiB"), "{}", answer.body);
    }
    let with_cookie = |bytes| format!("GET /healthz HTTP/1.1\r\ncookie: {}\r\n\r\n", "a".repeat(bytes));
    assert_eq!([60_000, 1 << 20].map(|bytes| Http1::connect(&server.http).status(&with_cookie(bytes))), [200, 431]);
    let bad_chunk = check_head("transfer-encoding: chunked") + "not a length\r\n";
    assert_eq!(["no request\r\n\r\n", &bad_chunk].map(|text| Http1::connect(&server.http).status(text)), [400; 2]);
    assert_eq!(Http1::connect(&server.http).status(&check((1 << 20) - 10)), 200);
}

#[test]
fn probes_are_answered_while_both_listeners_are_full() {
    let server = listening(&["--max-connections=3"]);
    let mut grpc = [(); 3].map(|()| Http2::connect(&server.grpc, b""));
    assert!(grpc.iter_mut().all(Http2::is_open));
    assert_eq!(wait_for_close(&mut connect(&server.grpc)), b"");

    let mut http = [(); 3].map(|()| Http1::connect(&server.http));
    assert!(http.iter_mut().all(|http| http.status(&check(1)) == 200));
    let [live, ready, metrics, checked] = [get("/healthz"), get("/readyz"), get("/metrics"), check(1)]
        .map(|request| Http1::connect(&server.http).send(&request).answer());
    assert_eq!([&live, &ready, &metrics].map(|answer| (answer.status, answer.is_last)), [(200, true); 3]);
    assert!(checked.status == 503 && checked.body.contains("too many connections"));
    assert_eq!(series(&metrics.body, "weirgate_refused_connections_total"), 1.0);
    assert_eq!(series(&metrics.body, r#"weirgate_open_connections{listener="--grpc-addr"}"#), 3.0);

    drop((grpc, http));
    wait_until("a place", || ask(&plain(&server.grpc)).is_ok());
    wait_until("a place", || Http1::connect(&server.http).status(&check(1)) == 200);
}
