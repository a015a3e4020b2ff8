//! Why a request failed, in the shape that its API gives errors.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value as Json, json};

use crate::Error;

pub const CONTEXT_EXCEEDED: &str = "context_length_exceeded";

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub parameter: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), parameter: None, code: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn of_parameter(name: &str, complaint: impl Display) -> Self {
        Self { parameter: Some(name.into()), ..Self::invalid(format!("`{name}` {complaint}")) }
    }

    /// Names the parameter that it is about.
    pub fn at(self, name: &str) -> Self {
        Self {
            parameter: Some(name.into()),
            message: format!("`{name}`: {}", self.message),
            ..self
        }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// For an engine that dropped a request without a last event.
    pub fn engine_stopped() -> Self {
        Self::unavailable("the engine has stopped")
    }

    pub fn in_openai_shape(&self) -> Json {
        let Self { status, message, parameter, code } = self;
        let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": message, "type": kind, "param": parameter, "code": code}})
    }

    pub fn in_anthropic_shape(&self) -> Json {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Agents look for these words, and then shorten their conversation.
        let lead = if self.code == Some(CONTEXT_EXCEEDED) { "prompt is too long: " } else { "" };
        let error = json!({"type": kind, "message": format!("{lead}{}", self.message)});
        json!({"type": "error", "error": error, "request_id": null})
    }

    /// The response to a request for `path`.
    pub fn response(&self, path: &str) -> Response {
        let body = match path.starts_with("/v1/messages") {
            true => self.in_anthropic_shape(),
            false => self.in_openai_shape(),
        };
        let mut response = (self.status, json_response(&body)).into_response();
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(k, v)| (k, HeaderValue::from_static(v))));
        response
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::ContextFull { .. } => {
                Self { code: Some(CONTEXT_EXCEEDED), ..Self::invalid(message) }
            }
            Error::UnknownToken { .. }
            | Error::Template(_)
            | Error::Invalid(_)
            | Error::Unsupported(_) => Self::invalid(message),
            Error::QueueFull | Error::OutOfMemory(_) | Error::DeviceLost(_) => {
                Self::unavailable(message)
            }
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, message),
        }
    }
}

pub fn json_response(body: &Json) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
