//! TLS, mutual TLS and Unix sockets, from the client and from `weirgate ask`.

use std::fs;

use weirgate_client::{Builder, Error, Tls};

use super::{Background, strict};
use crate::support::{
    certificates::Authority,
    server::{Listening, run, weirgate},
};

fn start(flags: &[&str]) -> Listening {
    Listening::start(weirgate().args(["serve", "--limit=9/hour"]).args(flags), tempfile::tempdir().unwrap())
}

fn remaining(client: Builder) -> Result<u64, Error> {
    Ok(Background::start().run(client.build()?.should_rate_limit("k", 1))?.remaining())
}

fn ask(addr: &str, flags: &[&str]) -> (i32, String) {
    run(weirgate().args(["ask", "k", "--addr", addr]).args(flags))
}

#[test]
fn mutual_tls_needs_trust_both_ways() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let (ca, own, caller) = (authority.ca(), authority.issue("limits.test"), authority.issue("caller"));
    let server = start(&["--tls-cert", &own.cert, "--tls-key", &own.key, "--tls-client-ca", &ca]);
    let addr = server.grpc.trim_start_matches("https://");
    // As an editor on Windows would save them.
    for path in [&caller.cert, &caller.key] {
        fs::write(path, format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n"))).unwrap();
    }

    let read = |path: &str| fs::read(path).unwrap();
    let with = |tls| remaining(strict(&[&format!("https://{addr}")]).tls(tls));
    let anonymous = Tls::default().ca(read(&ca));
    let known = anonymous.clone().identity(read(&caller.cert), read(&caller.key));
    assert_eq!(with(known.clone()).unwrap(), 8);
    assert_eq!(with(known.clone().server_name("limits.test")).unwrap(), 7);
    for tls in [known.clone().server_name("other.test"), known.ca(read(&stranger.ca()))] {
        assert!(matches!(with(tls), Err(Error::Unreachable(cause)) if cause.message().contains("certificate")));
    }
    assert!(matches!(with(anonymous), Err(Error::Unreachable(_))));
    assert!(matches!(remaining(strict(&[addr])), Err(Error::Unreachable(_))));

    let flags = ["--tls-ca", &ca, "--tls-cert", &caller.cert, "--tls-key", &caller.key];
    assert_eq!(ask(addr, &flags), (0, "allowed by per-key: 6 left of 9\n".into()));
    assert_eq!(ask(&format!("https://{addr}"), &flags).0, 0);
    for (addr, flags, reason) in [
        (addr, &[][..], "--tls-ca"),
        (addr, &flags[..2], "--tls-cert"),
        (addr, &["--tls-ca", &stranger.ca()], "certificate"),
        (addr, &["--tls-ca", "missing.crt"], "missing.crt: No such file"),
        (&format!("http://{addr}"), &flags, "write --addr https://"),
    ] {
        let (code, text) = ask(addr, flags);
        assert!(code == 2 && text.contains(reason), "{flags:?}: {text}");
    }
}

#[test]
fn a_unix_socket_is_an_address() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("grpc.sock").display().to_string();
    let _server = start(&["--grpc-addr", &format!("unix:{path}")]);
    assert_eq!(remaining(strict(&[&format!("unix:{path}")])).unwrap(), 8);
    assert_eq!(remaining(strict(&[&format!("unix://{path}")])).unwrap(), 7);
    assert_eq!(ask(&format!("unix:{path}"), &[]), (0, "allowed by per-key: 6 left of 9\n".into()));
}
