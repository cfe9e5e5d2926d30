//! gRPC on a Unix socket.

use std::fs;

use rustix::process::Signal;
use tonic::transport::Endpoint;

use super::{ask, listening, serve};
use crate::support::server::run;

#[test]
fn a_stale_socket_is_replaced_but_never_a_live_one_or_another_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("grpc.sock");
    let flags = ["--grpc-addr", &format!("unix://{}", path.display())];
    let first = listening(&flags);
    let endpoint = Endpoint::from_shared(first.grpc.clone()).unwrap();
    let refusal = || {
        let (code, text) = run(&mut serve(&flags));
        assert!(code == 1 && text.contains("set another --grpc-addr"), "{text}");
        text
    };
    assert!(refusal().contains("in use"));
    assert!(ask(&endpoint).unwrap().allowed);

    drop(first);
    assert!(path.exists(), "a killed server leaves its socket");
    let mut second = listening(&flags);
    assert!(ask(&endpoint).unwrap().allowed);
    second.process.signal(Signal::TERM);
    assert!(second.process.wait_for_exit().success() && !path.exists());

    fs::write(&path, "precious").unwrap();
    assert!(refusal().contains("not a socket"));
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
}
