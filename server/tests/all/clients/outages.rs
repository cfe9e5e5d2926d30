//! Servers that are absent, silent, cut off or leaving.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use rustix::process::Signal;
use weirgate_client::{Client, Error, OnUnreachable};

use super::{Background, client_of, closed_port, strict, tap::Tap};
use crate::support::{
    PATIENCE,
    requests::{ms, secs},
    server::Server,
    wait_for, wait_until,
    world::per_key,
};

const CHARGED: &str = r#"weirgate_charged_total{domain="default",rule="r"}"#;

fn server() -> Server {
    Server::start(&per_key("limit: 1_000_000/year, algorithm: token_bucket"), &[])
}

#[test]
fn an_outage_gets_the_chosen_answer_and_the_decision_shows_it() {
    let (runtime, (_refusing, refusing), (silent, silent_addr)) = (Background::start(), closed_port(), closed_port());
    silent.listen(16).unwrap();
    for (addr, timeout, cause) in [(&refusing, PATIENCE, "refused"), (&silent_addr, ms(50), "deadline")] {
        let client = |choice| Client::builder([addr]).timeout(timeout).on_unreachable(choice).build().unwrap();
        let ask = |choice| runtime.run(client(choice).should_rate_limit("k", 1).wait(2 * PATIENCE));
        for (choice, expected) in [(OnUnreachable::Allow, (true, None)), (OnUnreachable::Deny, (false, Some(secs(1))))]
        {
            let decision = ask(choice).unwrap();
            assert_eq!((decision.allowed(), decision.retry_after()), expected);
            assert!(decision.unreachable().unwrap().message().contains(cause), "{decision:?}");
        }
        assert!(matches!(ask(OnUnreachable::Error), Err(Error::Unreachable(_))));
        assert!(matches!(runtime.run(client(OnUnreachable::Allow).adjust("k", 1)), Err(Error::Unreachable(_))));
    }
}

#[test]
fn a_server_that_comes_late_is_found_and_owes_no_refund() {
    let (server, runtime, (socket, addr)) = (server(), Background::start(), closed_port());
    let client = strict(&[&addr]).on_unreachable(OnUnreachable::Allow).build().unwrap();
    let unrecorded = runtime.run(client.should_rate_limit("k", 100).reserve()).unwrap();
    assert!(unrecorded.decision().unreachable().is_some());

    socket.listen(16).unwrap();
    let _tap = Tap::on(socket.into(), &server);
    wait_until("a decision", || runtime.run(client.should_rate_limit("k", 500)).unwrap().unreachable().is_none());
    runtime.run(unrecorded.settle(1)).unwrap();
    assert_eq!(server.look("key=k").remaining, 1_000_000 - 500);
}

#[test]
fn calls_spread_over_the_live_addresses_and_dead_ones_fail_none() {
    let (mut servers, runtime) = ([server(), server()], Background::start());
    let ((_refusing, refusing), (silent, silent_addr)) = (closed_port(), closed_port());
    silent.listen(16).unwrap();
    let tap = Tap::before(&servers[1]);
    let client = strict(&[&refusing, &servers[0].grpc, &silent_addr, &tap.addr]).build().unwrap();
    let ask = || assert!(runtime.run(client.should_rate_limit("k", 1)).unwrap().allowed());
    wait_until("both servers to get calls", || {
        ask();
        servers.iter().all(|server| server.metric(CHARGED) >= 5.0)
    });

    // A call that the silent server gets is lost. It then gets no more.
    tap.hold_answers(true);
    let sent = tap.sizes().len();
    wait_until("a call to go unanswered", || {
        runtime.run(client.should_rate_limit("k", 1).timeout(ms(100))).is_err() && tap.sizes().len() > sent
    });
    (0..20).for_each(|_| ask());

    tap.hold_answers(false);
    servers[0].process.signal(Signal::KILL);
    servers[0].process.wait_for_exit();
    wait_for("the other server to be used again", || runtime.run(client.should_rate_limit("k", 1)).ok().map(drop));
    (0..20).for_each(|_| ask());
}

#[test]
fn a_call_that_was_cut_off_is_not_sent_again() {
    let (server, runtime, (spare, spare_addr)) = (server(), Background::start(), closed_port());
    let tap = Tap::before(&server);
    let client = strict(&[&tap.addr, &spare_addr]).build().unwrap();
    assert!(runtime.run(client.should_rate_limit("k", 0)).unwrap().allowed());
    tap.hold_answers(true);
    let call = runtime.spawn(client.should_rate_limit("k", 7));
    server.wait_for_metric(CHARGED, 7);

    spare.listen(16).unwrap();
    let spare = Tap::on(spare.into(), &server);
    wait_until("the spare to be in use", || {
        drop(runtime.spawn(client.should_rate_limit("k", 0)));
        !spare.sizes().is_empty()
    });
    drop(tap);
    assert!(matches!(runtime.run(call).unwrap(), Err(Error::Unreachable(_))));
    assert_eq!(server.metric(CHARGED), 7.0);
}

/// Keeps calls going while `during` runs. All must be allowed, and it returns how many there were.
fn under_load(client: &Client, during: impl FnOnce()) -> u64 {
    let (runtime, is_done) = (Background::start(), Arc::new(AtomicBool::new(false)));
    let callers = [1, 1, 2, 3].map(|pause| {
        let (client, is_done) = (client.clone(), is_done.clone());
        runtime.spawn(async move {
            let mut calls = 0;
            while !is_done.load(Ordering::Relaxed) {
                assert!(client.should_rate_limit("k", 1).await.unwrap().allowed());
                calls += 1;
                tokio::time::sleep(ms(pause)).await;
            }
            calls
        })
    });
    during();
    is_done.store(true, Ordering::Relaxed);
    callers.into_iter().map(|caller| runtime.run(caller).unwrap()).sum()
}

fn wait_for_more_calls(server: &Server, more: f64) {
    let goal = server.metric(CHARGED) + more;
    wait_until("more calls", || server.metric(CHARGED) >= goal);
}

#[test]
fn a_server_that_drains_under_load_fails_no_call() {
    let mut servers = [server(), server()];
    under_load(&strict(&[&servers[0].grpc, &servers[1].grpc]).build().unwrap(), || {
        servers.iter().for_each(|server| wait_for_more_calls(server, 20.0));
        servers[0].process.signal(Signal::TERM);
        assert!(servers[0].process.wait_for_exit().success());
        wait_for_more_calls(&servers[1], 20.0);
    });
}

#[test]
fn connections_that_age_out_under_load_fail_no_call_and_charge_none_twice() {
    let server = Server::start(&per_key("limit: 1_000_000/hour"), &["--connection-age=50ms"]);
    // Each caller pauses for a millisecond or more, so these take many times that age.
    let calls = under_load(&client_of(&server.grpc), || wait_for_more_calls(&server, 1000.0));
    assert_eq!(server.metric(CHARGED), calls as f64);
}
