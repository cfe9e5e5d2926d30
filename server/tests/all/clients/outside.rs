//! The crates as a user gets them: by a git URL, from outside the checkout.

use std::{fs, process::Command};

use crate::support::{
    repository,
    server::{Server, run},
    world::per_key,
};

#[test]
#[ignore = "a soak: scripts/soak runs it"]
fn a_crate_outside_the_checkout_builds_on_the_last_commit_and_gets_decisions() {
    let (folder, root) = (tempfile::tempdir().unwrap(), repository("").canonicalize().unwrap());
    let manifest = format!(
        r#"
        package = {{ name = "outside", edition = "2024" }}
        bin = [{{ name = "outside", path = "main.rs" }}]
        profile.dev.debug = false

        [dependencies]
        tokio = {{ version = "1", features = ["macros", "rt"] }}
        weirgate-client = {{ git = "file://{0}" }}
        weirgate-tower = {{ git = "file://{0}", default-features = false }}
        "#,
        root.display()
    );
    fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
    fs::copy(root.join("client/grpc/examples/pace.rs"), folder.path().join("main.rs")).unwrap();
    // The same versions, and a lasting target folder, spare later runs most of the work.
    fs::copy(root.join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    let target = root.join("target/outside");
    let (code, text) =
        run(Command::new(env!("CARGO")).args(["build", "--target-dir"]).arg(&target).current_dir(&folder));
    assert_eq!(code, 0, "{text}");
    let lock = fs::read_to_string(folder.path().join("Cargo.lock")).unwrap();
    let has = |name: &str| lock.contains(&format!("name = \"{name}\"\n"));
    assert_eq!(["weirgate-client", "weirgate", "redis"].map(has), [true, false, false]);

    let server = Server::start(&per_key("limit: 7/hour"), &[]);
    let (code, text) = run(Command::new(target.join("debug/outside")).arg(&server.grpc));
    assert_eq!((code, text.matches(" sent\n").count(), text.matches("not sent").count()), (0, 7, 3), "{text}");
}
