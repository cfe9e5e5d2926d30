//! A certificate authority that lasts for one test.

use std::{fs, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

/// The paths of PEM files.
pub struct Credentials {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, format!("test authority {}", fastrand::u64(..)));
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let this = Self { issuer, folder: tempfile::tempdir().unwrap() };
        fs::write(this.ca(), this.issuer.pem()).unwrap();
        this
    }

    fn path(&self, name: PathBuf) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    /// The path of its own certificate.
    pub fn ca(&self) -> String {
        self.path("ca.crt".into())
    }

    /// For a server or a client, valid for `name` and for loopback.
    pub fn issue(&self, name: &str) -> Credentials {
        let key = KeyPair::generate().unwrap();
        let parameters = CertificateParams::new([name, "localhost", "127.0.0.1"].map(String::from)).unwrap();
        let [cert_path, key_path] = ["crt", "key"].map(|ending| self.path(format!("{name}.{ending}").into()));
        fs::write(&cert_path, parameters.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&key_path, key.serialize_pem()).unwrap();
        Credentials { cert: cert_path, key: key_path }
    }

    pub fn trusting_client(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.issuer.pem()))
    }
}

impl Credentials {
    pub fn identity(&self) -> Identity {
        Identity::from_pem(fs::read(&self.cert).unwrap(), fs::read(&self.key).unwrap())
    }
}
