//! One HTTP/2 connection, written frame by frame: a library's client would cost as much as the server under test.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags};
use weirgate::api::FRAME_PREFIX_BYTES;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const FRAME_HEAD_BYTES: usize = 9;
const MAX_FRAME_BYTES: usize = 16_384;
const INITIAL_WINDOW: i64 = 65_535;
const HPACK_STATIC_ENTRIES: usize = 61;

struct Stream {
    due: Instant,
    /// The first two bytes of the reply's message.
    reply_start: Option<[u8; 2]>,
}

pub struct Connection {
    socket: TcpStream,
    output: Vec<u8>,
    input: Box<[u8]>,
    buffered: usize,
    /// The header block of the next request, and of all after the first.
    headers: Vec<u8>,
    indexed_headers: Vec<u8>,
    next_stream: u32,
    send_window: i64,
    unacknowledged: u32,
    streams: HashMap<u32, Stream>,
}

fn put_frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, body: &[u8]) {
    output.put_uint(body.len() as u64, 3);
    output.put_slice(&[kind, flags]);
    output.put_u32(stream);
    output.put_slice(body);
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        Ok(0) => Err(io::Error::other("the server closed the connection")),
        other => other,
    }
}

impl Connection {
    pub fn open(addr: SocketAddr, path: &str) -> io::Result<Self> {
        let socket = TcpStream::connect(addr)?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        // What Envoy's own client sends, with a timeout that is long enough for saturation.
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", path),
            (":authority", "ratelimit"),
            ("te", "trailers"),
            ("grpc-timeout", "5000m"),
            ("content-type", "application/grpc"),
            ("x-envoy-internal", "true"),
            ("x-forwarded-for", "127.0.0.1"),
            ("x-envoy-expected-rq-timeout-ms", "5000"),
        ];
        let literal = |(name, value): (&str, &str)| {
            [&[0x40, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
        };
        let mut output = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        put_frame(&mut output, SETTINGS, 0, 0, &[]);
        put_frame(&mut output, WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
        Ok(Self {
            socket,
            output,
            input: vec![0; 1 << 18].into(),
            buffered: 0,
            headers: fields.map(literal).concat(),
            indexed_headers: (1..=fields.len()).rev().map(|age| 0x80 | (HPACK_STATIC_ENTRIES + age) as u8).collect(),
            next_stream: 1,
            send_window: INITIAL_WINDOW,
            unacknowledged: 0,
            streams: HashMap::default(),
        })
    }

    pub fn in_flight(&self) -> usize {
        self.streams.len()
    }

    pub fn has_room(&self, most_streams: usize) -> bool {
        self.send_window >= MAX_FRAME_BYTES as i64 && self.streams.len() < most_streams
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.output.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })
    }

    pub fn send(&mut self, message: Bytes, due: Instant) {
        assert!(message.len() <= MAX_FRAME_BYTES, "a call must fit in one frame of 16 KiB");
        put_frame(&mut self.output, HEADERS, END_HEADERS, self.next_stream, &self.headers);
        put_frame(&mut self.output, DATA, END_STREAM, self.next_stream, &message);
        self.headers.clone_from(&self.indexed_headers);
        self.send_window -= message.len() as i64;
        self.streams.insert(self.next_stream, Stream { due, reply_start: None });
        self.next_stream += 2;
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.output.is_empty() {
            let written = unless_blocked(self.socket.write(&self.output))?;
            self.output.drain(..written);
        }
        Ok(())
    }

    /// Reports each finished call's latency, and the start of its reply unless it failed.
    pub fn receive(&mut self, mut finished: impl FnMut(Duration, Option<[u8; 2]>)) -> io::Result<()> {
        self.buffered += unless_blocked(self.socket.read(&mut self.input[self.buffered..]))?;
        let (now, mut rest) = (Instant::now(), &self.input[..self.buffered]);
        while let Some((mut head, tail)) = rest.split_at_checked(FRAME_HEAD_BYTES) {
            let (length, kind, flags, id) = (head.get_uint(3) as usize, head.get_u8(), head.get_u8(), head.get_u32());
            let Some((mut body, tail)) = tail.split_at_checked(length) else { break };
            rest = tail;
            match kind {
                DATA => {
                    self.unacknowledged += length as u32;
                    if let Some(Stream { reply_start: start @ None, .. }) = self.streams.get_mut(&id) {
                        *start = body.get(FRAME_PREFIX_BYTES..).and_then(<[u8]>::first_chunk).copied();
                    }
                }
                HEADERS | RST_STREAM if kind == RST_STREAM || flags & END_STREAM != 0 => {
                    if let Some(stream) = self.streams.remove(&id) {
                        finished(now - stream.due, stream.reply_start);
                    }
                }
                SETTINGS if flags & ACK == 0 => put_frame(&mut self.output, SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => put_frame(&mut self.output, PING, ACK, 0, body),
                WINDOW_UPDATE if id == 0 => self.send_window += i64::from(body.get_u32()),
                _ => {}
            }
        }
        let partial = self.buffered - rest.len()..self.buffered;
        self.buffered = partial.len();
        self.input.copy_within(partial, 0);
        if self.unacknowledged > 1 << 24 {
            put_frame(&mut self.output, WINDOW_UPDATE, 0, 0, &std::mem::take(&mut self.unacknowledged).to_be_bytes());
        }
        Ok(())
    }
}
