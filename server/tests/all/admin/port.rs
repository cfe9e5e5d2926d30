//! The admin port, and its token.

use std::{fs, net::TcpListener, process::Command, sync::Arc};

use socket2::{Domain, Socket, Type};
use weirgate::{
    engine::Engine,
    serve::admin::{self, Settings},
};

use super::command;
use crate::support::{
    server::{Server, folder_with, run, weirgate},
    tool,
    world::{Store, World, per_key},
};

const TOKEN: &str = "open-sesame";

#[test]
fn a_token_guards_every_call_and_is_never_shown() {
    let folder = folder_with("rules: []");
    fs::write(folder.path().join("token"), format!("\u{feff}{TOKEN}\r\n")).unwrap();
    let server = Server::start_in(folder, &["--config=rules.yaml", "--admin-token-file=token"]);
    let file = format!("--admin-token-file {}", server.process.path("token").display());
    for words in ["top", "explain a", "inspect a", "reset a", "override list", "override set --limit 0 --when key=a"] {
        for token in ["", "--admin-token open", "--admin-token open-sesame2"] {
            let (code, text) = command(&server, &format!("{words} {token}"));
            assert!(code == 2 && text.contains("needs its admin token"), "{words}: {text}");
        }
    }
    assert!(server.ask("key=a").allowed);
    assert_eq!(command(&server, &format!("override set --limit 0 --when key=a {file}")).0, 0);
    let with_variable = |words: &[&str]| run(weirgate().args(words).env("WEIRGATE_ADMIN_TOKEN", TOKEN));
    assert!(with_variable(&["explain", "a", "--admin-addr", &server.admin]).1.starts_with("denied"));

    let grpcurl = |flags: &[&str]| {
        run(Command::new(tool("grpcurl", "grpcurl"))
            .arg("-plaintext")
            .args(flags)
            .args([&server.admin, "weirgate.v1.Admin/ListOverrides"]))
    };
    assert!(grpcurl(&[]).1.contains("Unauthenticated"));
    assert!(grpcurl(&["-H", &format!("authorization: bearer {TOKEN}")]).1.contains("key=?"), "by reflection");

    let shown = [with_variable(&["serve", "--help"]).1, with_variable(&["top", "--help"]).1].concat();
    assert!(shown.contains("WEIRGATE_ADMIN_TOKEN"));
    assert!(!(shown + &server.process.read("stdout") + &server.wait_for_log("override set")).contains(TOKEN));
}

#[test]
fn the_server_refuses_an_admin_port_that_is_open_or_taken() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    for (flags, reason) in [
        (&["--admin-addr=0.0.0.0:0"][..], "needs a token"),
        (&["--admin-addr=[::]:0"], "needs a token"),
        (&["--admin-token= "], "one line of 1 to"),
        (&["--admin-token-file=missing"], "--admin-token-file missing: No such file"),
        (&["--admin-addr", &taken.local_addr().unwrap().to_string()], "set another --admin-addr"),
    ] {
        let (code, text) = run(weirgate().args(["serve", "--limit=1/s"]).args(flags));
        assert!(code == 1 && text.contains(reason), "{flags:?}: {text}");
    }
}

#[test]
fn a_default_address_that_is_taken_stops_nothing() {
    let (world, taken) = (World::new(Store::Memory, &per_key("limit: 1/s")), TcpListener::bind("127.0.0.1:0").unwrap());
    let settings = Settings { addr: taken.local_addr().unwrap(), is_default: true, token: None };
    let engine = Arc::new(Engine::new(world.shared.clone(), None));
    assert_eq!(world.runtime.block_on(admin::start(settings, engine, None)).unwrap(), None);
}

#[test]
fn a_command_says_which_address_it_cannot_reach() {
    // Bound, so that nothing else takes the port, but not listening.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    let addr = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    for words in [&["top"][..], &["explain", "a"]] {
        let (code, text) = run(weirgate().args(words).args(["--admin-addr", &addr]));
        assert!(code == 2 && text.starts_with(&format!("error: cannot reach {addr}: Connection refused")), "{text}");
    }
}
