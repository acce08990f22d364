//! The status in Prometheus's text format, over just enough HTTP.

mod families;

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use self::families::render;
use super::status::Status;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Each client has a thread. Beyond this many, the oldest is hung up on to make room, so idle
/// connections cannot keep a scrape waiting.
const MOST_CLIENTS: usize = 32;

pub fn serve(listener: &TcpListener, status: &(dyn Fn() -> Status + Sync)) {
    let mut clients: VecDeque<Weak<TcpStream>> = VecDeque::new();
    std::thread::scope(|scope| {
        for client in listener.incoming() {
            let Ok(client) = client.map(Arc::new) else {
                std::thread::sleep(TIMEOUT);
                continue;
            };
            clients.retain(|other| other.strong_count() > 0);
            if clients.len() == MOST_CLIENTS
                && let Some(oldest) = clients.pop_front().and_then(|oldest| oldest.upgrade())
            {
                let _ = oldest.shutdown(Shutdown::Both);
            }
            clients.push_back(Arc::downgrade(&client));
            let thread = std::thread::Builder::new().name("metrics".into());
            let _ = thread.spawn_scoped(scope, move || answer(&client, status));
        }
    });
}

fn answer(mut client: &TcpStream, status: impl Fn() -> Status) -> std::io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let began = Instant::now();
    let mut request = [0; 8192];
    let mut len = 0;
    while !request[..len].ends_with(b"\r\n\r\n") && !request[..len].ends_with(b"\n\n") {
        match client.read(&mut request[len..])? {
            count if count > 0 && began.elapsed() < TIMEOUT => len += count,
            _ => return Ok(()),
        }
    }
    let (code, body) = match request.strip_prefix(b"GET /metrics") {
        Some([b' ' | b'?', ..]) => ("200 OK", render(&status())),
        _ => ("404 Not Found", "Try GET /metrics\n".into()),
    };
    let head = format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}", body.len());
    client.write_all(
        format!("HTTP/1.1 {code}\r\n{head}\r\nConnection: close\r\n\r\n{body}").as_bytes(),
    )
}
