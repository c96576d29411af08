//! Answers the guest's HTTP requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use spec::{MmdsConfig, MmdsVersion};

use super::Store;
use crate::lock;

const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADERS: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const TTL_HEADERS: [&str; 2] = [
    "X-metadata-token-ttl-seconds",
    "X-aws-ec2-metadata-token-ttl-seconds",
];
const MAX_TTL_SECONDS: u64 = 21_600;
/// Past this many live tokens, the oldest is forgotten.
const MAX_TOKENS: usize = 1024;
pub const MAX_REQUEST_LEN: usize = 4096;

/// The HTTP side of the metadata service, with the session tokens that it has issued.
pub struct Service {
    store: Arc<Mutex<Store>>,
    needs_token: bool,
    always_text: bool,
    tokens: VecDeque<(String, Instant)>,
}

/// An HTTP response, ready to be sent.
pub struct EncodedResponse {
    pub bytes: Vec<u8>,
    /// How much of the input the request took, or `None` if the connection ends with this answer.
    pub consumed: Option<usize>,
}

struct Response {
    status: &'static str,
    headers: String,
    body: String,
}

fn text(status: &'static str, body: impl Into<String>) -> Response {
    Response {
        status,
        headers: "Content-Type: text/plain\r\n".into(),
        body: body.into(),
    }
}

/// The first of `names` that the request has, and its value.
fn header<'a>(
    request: &httparse::Request<'_, 'a>,
    names: &[&'static str],
) -> Option<(&'static str, &'a str)> {
    names.iter().find_map(|name| {
        let header = request
            .headers
            .iter()
            .find(|header| header.name.eq_ignore_ascii_case(name))?;
        Some((*name, str::from_utf8(header.value).unwrap_or_default()))
    })
}

impl Service {
    pub fn new(store: Arc<Mutex<Store>>, config: &MmdsConfig) -> Self {
        let needs_token = config.version == MmdsVersion::V2;
        Self {
            store,
            needs_token,
            always_text: config.imds_compat,
            tokens: VecDeque::new(),
        }
    }

    /// Answers the first request in `input`, if all of it is there.
    pub fn respond(&mut self, input: &[u8]) -> Option<EncodedResponse> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        let (response, consumed) = match request.parse(input) {
            Ok(httparse::Status::Partial) if input.len() < MAX_REQUEST_LEN => return None,
            Ok(httparse::Status::Complete(len)) => {
                let value = |name| header(&request, &[name]).map(|(_, value)| value);
                // No route takes a body, so one that is there ends the connection.
                let reusable = request.version == Some(1)
                    && value("Content-Length").is_none_or(|len| len == "0")
                    && value("Connection")
                        .is_none_or(|option| !option.eq_ignore_ascii_case("close"));
                (self.route(&request), reusable.then_some(len))
            }
            _ => (
                text("400 Bad Request", "The request is malformed or too long."),
                None,
            ),
        };
        let Response {
            status,
            headers,
            body,
        } = response;
        let connection = if consumed.is_some() {
            "keep-alive"
        } else {
            "close"
        };
        let len = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\n{headers}Connection: {connection}\r\nContent-Length: {len}"
        );
        Some(EncodedResponse {
            bytes: format!("{head}\r\n\r\n{body}").into_bytes(),
            consumed,
        })
    }

    fn route(&mut self, request: &httparse::Request<'_, '_>) -> Response {
        let steps = request
            .path
            .unwrap_or_default()
            .split('/')
            .filter(|step| !step.is_empty());
        let path: String = steps.flat_map(|step| ["/", step]).collect();
        match request.method {
            Some("GET") => self.get(request, &path),
            Some("PUT") if path == TOKEN_PATH => self.issue_token(request),
            Some("PUT") => text("404 Not Found", "There is nothing to PUT there."),
            _ => {
                let mut response = text("405 Method Not Allowed", "Only GET and PUT are allowed.");
                response.headers += "Allow: GET, PUT\r\n";
                response
            }
        }
    }

    fn get(&self, request: &httparse::Request<'_, '_>, path: &str) -> Response {
        let presented = header(request, &TOKEN_HEADERS).map(|(_, token)| token);
        let live =
            |(token, end): &(String, Instant)| Some(&**token) == presented && *end > Instant::now();
        if self.needs_token && !self.tokens.iter().any(live) {
            return text(
                "401 Unauthorized",
                format!("A valid token is needed; PUT {TOKEN_PATH} for one."),
            );
        }
        let accepts_json = header(request, &["Accept"])
            .is_some_and(|(_, kinds)| kinds.contains("application/json"));
        let store = lock(&self.store);
        match store.get().and_then(|document| document.pointer(path)) {
            None => text("404 Not Found", "There is no such metadata."),
            Some(value) if accepts_json && !self.always_text => {
                let headers = "Content-Type: application/json\r\n".into();
                Response {
                    status: "200 OK",
                    headers,
                    body: value.to_string(),
                }
            }
            Some(Value::String(value)) => text("200 OK", value),
            Some(Value::Object(fields)) => {
                let line = |(name, value): (&String, &Value)| {
                    if value.is_object() {
                        format!("{name}/")
                    } else {
                        name.clone()
                    }
                };
                text(
                    "200 OK",
                    fields.iter().map(line).collect::<Vec<_>>().join("\n"),
                )
            }
            Some(_) => text(
                "501 Not Implemented",
                "Only strings and objects have a plain-text form.",
            ),
        }
    }

    fn issue_token(&mut self, request: &httparse::Request<'_, '_>) -> Response {
        // A token must not go to whoever is behind a proxy in the guest.
        if header(request, &["X-Forwarded-For"]).is_some() {
            return text("400 Bad Request", "X-Forwarded-For is not allowed.");
        }
        let ttl =
            header(request, &TTL_HEADERS).and_then(|(name, ttl)| Some((name, ttl.parse().ok()?)));
        let Some((name, ttl @ 1..=MAX_TTL_SECONDS)) = ttl else {
            return text(
                "400 Bad Request",
                format!("{} must be 1 to {MAX_TTL_SECONDS}.", TTL_HEADERS[0]),
            );
        };
        let mut secret = [0; 24];
        if crate::fill_random(&mut secret).is_err() {
            return text(
                "500 Internal Server Error",
                "The host has no random numbers.",
            );
        }
        let (token, now) = (
            secret.map(|byte| format!("{byte:02x}")).concat(),
            Instant::now(),
        );
        self.tokens.retain(|(_, end)| *end > now);
        if self.tokens.len() == MAX_TOKENS {
            self.tokens.pop_front();
        }
        self.tokens
            .push_back((token.clone(), now + Duration::from_secs(ttl)));
        let mut response = text("200 OK", token);
        response.headers += &format!("{name}: {ttl}\r\n");
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_serves_only_the_bearer_of_a_token() {
        let mut store = Store::new(1000);
        store
            .put(serde_json::json!({"a": {"b": "text", "c": {}}, "n": 1}))
            .unwrap();
        let config = MmdsConfig {
            version: MmdsVersion::V2,
            ..MmdsConfig::default()
        };
        let mut service = Service::new(Arc::new(Mutex::new(store)), &config);
        let mut ask = |start: &str, headers: &str| {
            let request = format!("{start} HTTP/1.1\r\n{headers}\r\n");
            let reply =
                String::from_utf8(service.respond(request.as_bytes()).unwrap().bytes).unwrap();
            (
                reply[9..12].to_owned(),
                reply.split_once("\r\n\r\n").unwrap().1.to_owned(),
            )
        };
        let ttl = "x-metadata-token-ttl-seconds: 60\r\n";
        assert_eq!(ask("GET /a", "").0, "401");
        assert_eq!(ask("GET /a", "X-metadata-token: 00\r\n").0, "401");
        assert_eq!(ask("PUT /latest/api/token", "").0, "400");
        assert_eq!(
            ask(
                "PUT /latest/api/token",
                &format!("{ttl}X-Forwarded-For: a\r\n")
            )
            .0,
            "400"
        );
        let token = format!(
            "X-aws-ec2-metadata-token: {}\r\n",
            ask("PUT /latest/api/token", ttl).1
        );
        assert_eq!(ask("GET //a/", &token).1, "b\nc/");
        assert_eq!(ask("GET /a/b", &token).1, "text");
        assert_eq!(
            ask("GET /a/b", &format!("{token}Accept: application/json\r\n")).1,
            "\"text\""
        );
        assert_eq!(ask("GET /n", &token).0, "501");
        assert_eq!(ask("GET /x", &token).0, "404");
        assert_eq!(ask("POST /a", &token).0, "405");
    }
}
