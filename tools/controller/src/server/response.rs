//! Bodies, and errors in the form that Kubernetes' clients understand.

use anyhow::Result;
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderValue};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use serde_json::{Value, json};

use crate::cluster::ApiError;
use crate::object::without_nulls;

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<Full<Bytes>>;

/// A review has two versions of an object, each of which the API server limits to 3 MiB.
const MAX_BODY: usize = 7 << 20;

/// An error that the caller gets with this status code.
pub fn refusal(code: u16, message: impl ToString) -> anyhow::Error {
    let reason = match code {
        400 => "BadRequest",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "NotFound",
        405 => "MethodNotAllowed",
        409 => "Conflict",
        429 => "TooManyRequests",
        _ => "",
    };
    ApiError {
        code,
        reason: reason.into(),
        message: message.to_string(),
    }
    .into()
}

pub async fn read_body(request: Request) -> Result<Bytes> {
    let body = Limited::new(request.into_body(), MAX_BODY).collect().await;
    Ok(body.map_err(|error| refusal(400, error))?.to_bytes())
}

pub fn json(code: u16, body: &Value) -> Response {
    let mut response = Response::new(without_nulls(body).to_string().into());
    *response.status_mut() =
        StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub fn accepted() -> Response {
    json(
        202,
        &json!({"apiVersion": "v1", "kind": "Status", "status": "Success", "code": 202}),
    )
}

pub fn status(error: &anyhow::Error) -> Value {
    let known = error.downcast_ref::<ApiError>();
    let (code, reason) = known.map_or((500, "InternalError"), |known| (known.code, &known.reason));
    json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "code": code, "reason": reason, "message": format!("{error:#}"),
    })
}

pub fn failure(error: &anyhow::Error) -> Response {
    json(
        error
            .downcast_ref::<ApiError>()
            .map_or(500, |known| known.code),
        &status(error),
    )
}
