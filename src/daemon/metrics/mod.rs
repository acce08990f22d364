//! The status in Prometheus's text format, over just enough HTTP.

mod families;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use self::families::render;
use super::status::Status;

const TIMEOUT: Duration = Duration::from_secs(2);

pub fn serve(listener: &TcpListener, status: impl Fn() -> Status) {
    for client in listener.incoming() {
        match client {
            Ok(client) => drop(answer(client, &status)),
            Err(_) => std::thread::sleep(TIMEOUT),
        }
    }
}

fn answer(mut client: TcpStream, status: impl Fn() -> Status) -> std::io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let (mut request, mut len, began) = ([0; 8192], 0, Instant::now());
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
