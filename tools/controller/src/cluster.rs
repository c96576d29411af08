//! Calls to the API server.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use serde_json::{Value, json};
use subresources::Caller;

use crate::kinds::{ACCESS_REVIEW, EVENT, Kind};
use crate::object::{Fields, Key, Object, merge_patch, now};

pub const NAME: &str = "husk-controller";
const TIMEOUT: Duration = Duration::from_secs(30);
const MERGE_PATCH: &str = "application/merge-patch+json";

/// The API server.
pub struct Cluster {
    pub client: kube::Client,
}

/// The API server's refusal of a call.
#[derive(Debug)]
pub struct ApiError {
    pub code: u16,
    pub reason: String,
    pub message: String,
}

impl fmt::Display for ApiError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl ApiError {
    pub fn has_code(error: &anyhow::Error, code: u16) -> bool {
        error
            .downcast_ref::<Self>()
            .is_some_and(|error| error.code == code)
    }
}

/// Makes an [`ApiError`] of a refusal, which kube would print with all its fields, and twice.
pub fn plain_error(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::Error::new(ApiError {
            code: status.code,
            reason: status.reason,
            message: status.message,
        }),
        other => other.into(),
    }
}

/// What RBAC is asked about. An empty field stands for all.
#[derive(Clone, Copy, Default)]
pub struct Access<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
}

impl<'a> Access<'a> {
    pub fn to(verb: &'a str, kind: &Kind, namespace: &'a str) -> Self {
        Self {
            verb,
            group: kind.group(),
            resource: kind.plural,
            namespace,
            ..Self::default()
        }
    }
}

impl fmt::Display for Access<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {}", self.verb, self.resource)?;
        for (separator, part) in [
            ("/", self.subresource),
            (" ", self.name),
            (" in the namespace ", self.namespace),
        ] {
            if !part.is_empty() {
                write!(out, "{separator}{part}")?;
            }
        }
        Ok(())
    }
}

impl Cluster {
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<Object> {
        let body = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(body)?
        };
        let request = Request::builder().method(method).uri(path);
        let request = request.header(CONTENT_TYPE, content_type).body(body)?;
        let answer = tokio::time::timeout(TIMEOUT, self.client.request(request)).await;
        let answer = answer.with_context(|| format!("the API server did not answer for {path}"))?;
        answer.map(Object).map_err(plain_error)
    }

    pub async fn read(&self, path: &str) -> Result<Object> {
        self.call(Method::GET, path, "application/json", &Value::Null)
            .await
    }

    /// `None` also if the cluster has no such kind.
    pub async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<Object>> {
        // Names come from users' manifests, and go into a path.
        let is_safe = |name: &str| manifest::is_valid_name(name);
        if !is_safe(&key.name) || !(key.namespace.is_empty() || is_safe(&key.namespace)) {
            return Ok(None);
        }
        unless_code(404, self.read(&path(kind, key)).await)
    }

    pub async fn create(&self, kind: &Kind, object: &Object) -> Result<Object> {
        self.call(
            Method::POST,
            &kind.path(object.namespace()),
            "application/json",
            object,
        )
        .await
    }

    /// Makes the object, or sets these fields in it.
    pub async fn apply(&self, kind: &Kind, object: &Object) -> Result<Object> {
        let path = format!(
            "{}?fieldManager={NAME}&force=true",
            path(kind, &object.key())
        );
        self.call(Method::PATCH, &path, "application/apply-patch+yaml", object)
            .await
    }

    /// Writes what differs in `new`, if anything does. It fails with 409 if `old` is out of date.
    pub async fn update(&self, kind: &Kind, old: &Object, new: &Object) -> Result<Object> {
        self.patch(&path(kind, &old.key()), old, new).await
    }

    /// As [`Self::update`], for a kind whose status is a subresource.
    pub async fn update_status(&self, kind: &Kind, old: &Object, new: &Object) -> Result<Object> {
        self.patch(&format!("{}/status", path(kind, &old.key())), old, new)
            .await
    }

    async fn patch(&self, path: &str, old: &Object, new: &Object) -> Result<Object> {
        let Some(mut patch) = merge_patch(old, new) else {
            return Ok(old.clone());
        };
        patch.set(
            "/metadata/resourceVersion",
            old.text("/metadata/resourceVersion"),
        );
        self.call(Method::PATCH, path, MERGE_PATCH, &patch).await
    }

    /// Deletes this very object, and not a later one of its name. Gives the API server's answer,
    /// unless it was gone already.
    pub async fn delete(
        &self,
        kind: &Kind,
        object: &Object,
        grace_seconds: Option<u64>,
    ) -> Result<Option<Object>> {
        let options =
            json!({"preconditions": {"uid": object.uid()}, "gracePeriodSeconds": grace_seconds});
        let path = path(kind, &object.key());
        unless_code(
            404,
            self.call(Method::DELETE, &path, "application/json", &options)
                .await,
        )
    }

    pub async fn may(&self, caller: &Caller, access: Access<'_>) -> Result<bool> {
        let Access {
            verb,
            group,
            resource,
            subresource,
            namespace,
            name,
        } = access;
        let spec = json!({
            "user": caller.username,
            "groups": caller.groups,
            "extra": caller.extra,
            "resourceAttributes": {
                "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                "namespace": namespace, "name": name,
            },
        });
        let review = Object::new(ACCESS_REVIEW, &Key::new("", ""), json!({"spec": spec}));
        Ok(self.create(ACCESS_REVIEW, &review).await?["status"]["allowed"] == true)
    }

    /// Adds an Event to an object, and to the VM that controls it, which is where people look.
    pub async fn record(&self, about: &Object, is_warning: bool, reason: &str, message: &str) {
        eprintln!(
            "{} {}: {reason}: {}",
            about.text("/kind"),
            about.key(),
            message.escape_debug()
        );
        for subject in [&about.reference()].into_iter().chain(about.controller()) {
            let event = json!({
                "metadata": {"generateName": format!("{}-", manifest::label_value(about.name()))},
                "involvedObject": {
                    "apiVersion": subject["apiVersion"], "kind": subject["kind"], "uid": subject["uid"],
                    "namespace": about.namespace(), "name": subject["name"],
                },
                "type": if is_warning { "Warning" } else { "Normal" },
                "reason": reason,
                "message": message,
                "source": {"component": NAME},
                "firstTimestamp": now(),
                "lastTimestamp": now(),
                "count": 1,
            });
            let event = Object::new(EVENT, &about.key().sibling(""), event);
            // The log has it too, and a namespace that is being deleted takes no Events.
            let _ = self.create(EVENT, &event).await;
        }
    }
}

pub fn path(kind: &Kind, key: &Key) -> String {
    format!("{}/{}", kind.path(&key.namespace), key.name)
}

/// Turns one kind of refusal into `None`.
pub fn unless_code<T>(code: u16, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if ApiError::has_code(&error, code) => Ok(None),
        other => other.map(Some),
    }
}
