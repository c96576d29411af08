//! The API's HTTP server, through a real socket.
#![no_main]

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Arc, LazyLock};

use api::http::{Request, Response, RouteResult, Server, Service};
use husk_rig::catalog;
use protocol::chunked;

/// Treats a body in each of the ways that the real routes do.
struct Routes;

impl Service for Routes {
    fn respond(self: &Arc<Self>, request: &mut Request<'_>) -> RouteResult {
        match request.method.as_str() {
            "PUT" => return Ok(Response::json(&request.json::<serde_json::Value>()?)),
            "POST" => {
                let (stream, ahead) = request.hijack()?;
                let source = std::io::BufReader::new(ahead.as_slice().chain(stream));
                chunked::Reader::new(source).read_to_end(&mut Vec::new())?;
            }
            _ => {}
        }
        Ok(Response::NO_CONTENT)
    }
}

static ADDRESS: LazyLock<SocketAddr> = LazyLock::new(|| {
    let listener = catalog::listener();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || Arc::new(Server::new(3000)).serve(&listener, &Arc::new(Routes)));
    address
});

libfuzzer_sys::fuzz_target!(init: husk_fuzz::ignore_sigpipe(), |bytes: &[u8]| {
    let mut stream = UnixStream::connect_addr(&ADDRESS).unwrap();
    // The server may hang up at any point.
    let _ = stream.write_all(bytes);
    let _ = stream.shutdown(Shutdown::Write);
    let mut answers = Vec::new();
    let _ = stream.read_to_end(&mut answers);
    assert!(answers.is_empty() || answers.starts_with(b"HTTP/1.1 "));
});
