//! Just enough HTTP/1.1 to send any bytes in a header.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::TcpStream,
};

use super::PATIENCE;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        assert_eq!(self.headers["content-type"], "application/json");
        serde_json::from_str(&self.body).unwrap()
    }
}

/// `headers` is whole lines.
pub fn get(addr: &str, path: &str, headers: &[u8]) -> Response {
    send(addr, "GET", path, headers, b"")
}

pub fn post(addr: &str, path: &str, body: impl AsRef<[u8]>) -> Response {
    send(addr, "POST", path, b"", body.as_ref())
}

pub fn send(addr: &str, method: &str, path: &str, headers: &[u8], body: &[u8]) -> Response {
    let mut socket = TcpStream::connect(addr).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = if body.is_empty() { String::new() } else { format!("content-length: {}\r\n", body.len()) };
    let head = format!("{method} {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{length}");
    socket.write_all(&[head.as_bytes(), headers, b"\r\n", body].concat()).unwrap();
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    let fields = head.lines().filter_map(|line| line.split_once(": "));
    Response {
        status: head.split(' ').nth(1).unwrap().parse().unwrap(),
        headers: fields.map(|(name, value)| (name.to_lowercase(), value.into())).collect(),
        body: body.into(),
    }
}
