//! Calls that are already waiting share a request.

use futures_util::{FutureExt, future::join_all};
use weirgate_client::{Call, Code, Decision, Error};

use super::{Background, client_of, tap::Tap};
use crate::support::{PATIENCE, requests::ms, server::Server, wait_until, world::per_key};

/// The calls are all made before the client's own tasks get a turn.
fn together(runtime: &Background, calls: impl IntoIterator<Item = Call>) -> Vec<Result<Decision, Error>> {
    let calls = join_all(calls.into_iter().map(|call| tokio::task::unconstrained(call.into_future())));
    runtime.run(runtime.spawn(tokio::task::unconstrained(calls))).unwrap()
}

#[test]
fn waiting_calls_share_requests_within_the_limits_and_keep_their_own_answers() {
    let (server, runtime) = (Server::start(&per_key("limit: 10_000/hour"), &[]), Background::start());
    let tap = Tap::before(&server);
    let client = client_of(&tap.addr);

    let call =
        |n: u64| client.should_rate_limit(n.to_string(), n).domain(if n.is_multiple_of(100) { "typo" } else { "" });
    // More than the queue holds.
    for (n, answer) in (1u64..).zip(together(&runtime, (1..=5000).map(call))) {
        match answer {
            Ok(decision) => assert_eq!((!n.is_multiple_of(100), decision.remaining()), (true, 10_000 - n)),
            Err(error) => {
                assert!(n.is_multiple_of(100) && matches!(error, Error::Rejected(s) if s.code() == Code::NotFound))
            }
        }
    }
    let sizes = tap.sizes();
    assert_eq!((sizes.iter().sum::<usize>(), sizes.iter().max()), (5000, Some(&1000)));

    let long = (0..7).map(|n| client.should_rate_limit(n.to_string().repeat(300_000), 1));
    assert!(together(&runtime, long).into_iter().all(|answer| answer.unwrap().allowed()));
    let mut long_sizes = tap.sizes().split_off(sizes.len());
    long_sizes.sort();
    assert_eq!(long_sizes, [1, 3, 3]);
}

#[test]
fn no_call_is_held_back_behind_an_unanswered_one() {
    let (server, runtime) = (Server::start(&per_key("limit: 100/hour"), &[]), Background::start());
    let tap = Tap::before(&server);
    let client = client_of(&tap.addr);
    assert!(runtime.run(client.should_rate_limit("k", 1)).unwrap().allowed());
    tap.hold_answers(true);
    for sent in 2..=10 {
        runtime.spawn(client.should_rate_limit("k", 1));
        wait_until("the call to be sent", || tap.sizes() == vec![1; sent]);
    }
}

#[test]
fn expired_and_cancelled_calls_are_not_sent_and_spoil_no_other() {
    let (server, runtime) = (Server::start(&per_key("limit: 100/hour"), &[]), Background::start());
    let tap = Tap::before(&server);
    let client = client_of(&tap.addr);
    // The connection cannot be proven meanwhile, so calls stay with the client.
    tap.hold_answers(true);
    let call = |timeout| client.should_rate_limit("k", 1).timeout(timeout);
    let [patient, hasty] = [PATIENCE, ms(50)].map(|timeout| runtime.spawn(call(timeout)));
    assert!(runtime.run(async { call(PATIENCE).into_future().now_or_never() }).is_none());
    let expired = runtime.run(hasty).unwrap();
    assert!(matches!(expired, Err(Error::Unreachable(status)) if status.code() == Code::DeadlineExceeded));

    tap.hold_answers(false);
    assert_eq!(runtime.run(patient).unwrap().unwrap().remaining(), 99);
    assert_eq!(runtime.run(call(PATIENCE)).unwrap().remaining(), 98);
    assert_eq!(tap.sizes(), [1, 1]);
}
