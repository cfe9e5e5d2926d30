//! TLS and mutual TLS.

use std::{fs, io::BufReader, net::TcpStream, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tonic::transport::{Endpoint, Identity};

use super::{ask, connect, listening, plain, serve, wire::*};
use crate::support::{
    certificates::{Authority, Credentials},
    series,
    server::{Listening, run},
    wait_until,
};

fn secured(own: &Credentials, flags: &[&str]) -> Listening {
    listening(&[&["--tls-cert", &own.cert, "--tls-key", &own.key], flags].concat())
}

fn grpc(server: &Listening, trusted: &Authority, identity: Option<Identity>) -> Endpoint {
    let tls = identity.into_iter().fold(trusted.trusting_client(), |tls, identity| tls.identity(identity));
    Endpoint::from_shared(format!("https://{}", server.grpc)).unwrap().tls_config(tls).unwrap()
}

fn https(
    server: &Listening,
    trusted: &Authority,
    own: Option<&Credentials>,
) -> Http1<StreamOwned<ClientConnection, TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(trusted.ca()).unwrap()).unwrap();
    #[expect(deprecated, reason = "the server's provider")]
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let mut config = match own {
        Some(Credentials { cert, key }) => {
            let chain = vec![CertificateDer::from_pem_file(cert).unwrap()];
            builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap()).unwrap()
        }
        None => builder.with_no_client_auth(),
    };
    // What Go's and curl's clients offer.
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    let client = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    Http1(BufReader::new(StreamOwned::new(client, connect(&server.http))))
}

#[test]
fn both_listeners_serve_tls_and_nothing_else() {
    let authority = Authority::new();
    let own = authority.issue("weirgate");
    for path in [&own.cert, &own.key] {
        fs::write(path, format!("\u{feff}{}\n", fs::read_to_string(path).unwrap().replace('\n', "\r\n"))).unwrap();
    }
    let server = secured(&own, &[]);
    assert!(ask(&grpc(&server, &authority, None)).unwrap().allowed);
    assert_eq!(https(&server, &authority, None).status(&check(500_000)), 200);
    assert!(ask(&plain(&server.grpc)).is_err());
    assert!(!wait_for_close(&mut Http1::connect(&server.http).send(&get("/healthz")).0).starts_with(b"HTTP"));
    let metrics = || https(&server, &authority, None).send(&get("/metrics")).answer().body;
    wait_until("both failures", || series(&metrics(), "weirgate_tls_failures_total") >= 2.0);
}

#[test]
fn without_the_right_client_certificate_only_probes_are_served() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let flags = ["--tls-client-ca", &authority.ca(), "--tls-client-san", "other.test, envoy.test"];
    let server = secured(&authority.issue("weirgate"), &flags);
    let envoy = authority.issue("envoy.test");
    assert!(ask(&grpc(&server, &authority, Some(envoy.identity()))).unwrap().allowed);
    assert_eq!(https(&server, &authority, Some(&envoy)).status(&check(1)), 200);

    assert!(ask(&grpc(&server, &authority, None)).is_err());
    for wrong in [stranger.issue("envoy.test"), authority.issue("batch.test")] {
        assert!(ask(&grpc(&server, &authority, Some(wrong.identity()))).is_err());
        let mut http = https(&server, &authority, Some(&wrong));
        let mut answer = Vec::new();
        let _ = std::io::Write::write_all(http.0.get_mut(), check(1).as_bytes());
        assert!(std::io::Read::read_to_end(&mut http.0, &mut answer).is_err() && answer.is_empty());
    }
    let anonymous = |request: String| https(&server, &authority, None).status(&request);
    assert_eq!(["/healthz", "/readyz", "/metrics"].map(get).map(anonymous), [200; 3]);
    assert_eq!([check(1), get("/v1/auth/default"), get("/healthz/../v1/auth/default")].map(anonymous), [403; 3]);
    assert_eq!(ask(&grpc(&server, &authority, Some(envoy.identity()))).unwrap().remaining, super::LIMIT - 3);
}

#[test]
fn a_spiffe_id_names_a_client() {
    const ID: &str = "spiffe://cluster.local/ns/edge/sa/envoy";
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, "mesh");
    let mesh = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
    let (authority, ca) = (Authority::new(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&ca, mesh.pem()).unwrap();
    let flags = ["--tls-client-ca", ca.path().to_str().unwrap(), "--tls-client-san", ID];
    let server = secured(&authority.issue("weirgate"), &flags);
    let is_served = |id: &str| {
        let (key, mut parameters) = (KeyPair::generate().unwrap(), CertificateParams::default());
        parameters.subject_alt_names.push(SanType::URI(id.try_into().unwrap()));
        let identity = Identity::from_pem(parameters.signed_by(&key, &mesh).unwrap().pem(), key.serialize_pem());
        ask(&grpc(&server, &authority, Some(identity))).is_ok()
    };
    assert_eq!([ID, &format!("{ID}-canary")].map(is_served), [true, false]);
}

#[test]
fn changed_files_apply_whole_and_a_half_swapped_pair_leaves_the_last_good_one() {
    let (old, new) = (Authority::new(), Authority::new());
    let (own, next, ca) = (old.issue("weirgate"), new.issue("weirgate"), tempfile::NamedTempFile::new().unwrap());
    fs::copy(old.ca(), &ca).unwrap();
    let server = secured(&own, &["--tls-client-ca", ca.path().to_str().unwrap()]);
    let [old_client, new_client] = [&old, &new].map(|authority| authority.issue("client"));
    let is_served = |trusted, client: &Credentials| ask(&grpc(&server, trusted, Some(client.identity()))).is_ok();
    let mut open = https(&server, &old, Some(&old_client));
    let mut wait_for_current = |value| {
        wait_until("the reload", || {
            let metrics = open.send(&get("/metrics")).answer().body;
            let current = |flag| series(&metrics, &format!("weirgate_tls_current{{listener=\"{flag}\"}}"));
            ["--grpc-addr", "--http-addr"].map(current) == [value; 2]
        })
    };

    fs::copy(&next.cert, &own.cert).unwrap();
    wait_for_current(0.0);
    assert!(is_served(&old, &old_client));
    fs::copy(&next.key, &own.key).unwrap();
    wait_for_current(1.0);
    assert_eq!([is_served(&new, &old_client), is_served(&old, &old_client)], [true, false]);
    assert_eq!(https(&server, &new, None).status(&get("/healthz")), 200);

    // An empty CA must not open the door.
    fs::write(&ca, "").unwrap();
    wait_for_current(0.0);
    assert!(is_served(&new, &old_client) && ask(&grpc(&server, &new, None)).is_err());
    fs::copy(new.ca(), &ca).unwrap();
    wait_for_current(1.0);
    assert_eq!([is_served(&new, &new_client), is_served(&new, &old_client)], [true, false]);
    assert!(server.process.read("stderr").contains("certificates not reloaded"));
}

#[test]
fn bad_files_stop_the_start_and_are_named() {
    let authority = Authority::new();
    let (Credentials { cert, key }, other) = (authority.issue("weirgate"), authority.issue("other"));
    for (flags, reason) in [
        (&["--tls-cert", &cert][..], "--tls-key"),
        (&["--tls-client-ca", &cert], "--tls-cert"),
        (&["--tls-cert", &cert, "--tls-key", &key, "--tls-client-san=a"], "--tls-client-ca"),
        (&["--tls-cert", "missing.crt", "--tls-key", &key], "missing.crt: No such file"),
        (&["--tls-cert", &key, "--tls-key", &key], "weirgate.key: it holds no whole certificate"),
        (&["--tls-cert", &cert, "--tls-key", &cert], "weirgate.crt: it holds no unencrypted private key"),
        (&["--tls-cert", &cert, "--tls-key", &other.key], "other.key is not a usable key for"),
        (&["--tls-cert", &cert, "--tls-key", &key, "--tls-client-ca", &key], "weirgate.key: it holds no whole"),
    ] {
        let (code, text) = run(&mut serve(flags));
        assert!(code != 0 && text.contains(reason), "{flags:?}: {text}");
    }
}
