//! Puts a server a millisecond away.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

const ROUND_TRIP: Duration = Duration::from_millis(1);

/// The proxy lasts until a connection to `server` fails.
pub fn proxy(server: SocketAddr) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let addr = listener.local_addr()?;
    thread::spawn(move || {
        listener.incoming().try_for_each(|near| -> io::Result<()> {
            let (near, far) = (near?, TcpStream::connect(server)?);
            for (from, to, delay) in [(&near, &far, ROUND_TRIP), (&far, &near, Duration::ZERO)] {
                let (from, to) = (from.try_clone()?, to.try_clone()?);
                thread::spawn(move || relay(from, to, delay));
            }
            Ok(())
        })
    });
    Ok(addr)
}

/// A Redis link has one request in flight, which one read takes whole, so each is delayed once.
fn relay(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        thread::sleep(delay);
        to.write_all(&buffer[..length])?;
    }
    to.shutdown(Shutdown::Both)
}
