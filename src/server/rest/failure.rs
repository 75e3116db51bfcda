//! Errors in the form that the API's specification gives them.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::WWW_AUTHENTICATE;
use lance_namespace::ErrorCode;
use tonic::{Code, Status};

use crate::error::Error;
use crate::server::gate::MOVED;

pub(in crate::server) struct Failure {
    status: StatusCode,
    code: ErrorCode,
    message: String,
    is_moved: bool,
}

impl Failure {
    pub(super) fn invalid(message: impl Display) -> Self {
        Error::invalid(message).into()
    }

    /// Why the gate stopped reading a body.
    pub(in crate::server) fn of_body(error: impl Into<axum::BoxError>) -> Self {
        Self::from(&Status::from_error(error.into()))
    }

    pub(super) fn unsupported(what: impl Display) -> Self {
        let message = format!("Pennon does not support {what}");
        Self { status: StatusCode::NOT_ACCEPTABLE, code: ErrorCode::Unsupported, ..Self::invalid(message) }
    }

    /// For an error in which what is missing, or exists already, is not the table.
    pub(super) fn about(missing: ErrorCode, existing: ErrorCode) -> impl Fn(Error) -> Self {
        move |error| match error {
            Error::NotFound(_) => Self { code: missing, ..error.into() },
            Error::AlreadyExists(_) => Self { code: existing, ..error.into() },
            _ => error.into(),
        }
    }

    pub(super) fn conflict(code: ErrorCode, error: Error) -> Self {
        Self { status: StatusCode::CONFLICT, code, ..error.into() }
    }

    /// For a write that may have been stored, and must not be stored twice. `lancedb` sends a request again by itself
    /// after a 500, 502, 503 or 504.
    pub(in crate::server) fn not_to_be_repeated(self) -> Self {
        let status = if self.status.is_server_error() && !self.is_moved {
            StatusCode::INSUFFICIENT_STORAGE
        } else {
            self.status
        };
        Self { status, ..self }
    }

    pub(super) fn noting(self, note: impl Display) -> Self {
        Self { message: format!("{}; {note}", self.message), is_moved: false, ..self }
    }

    /// `lancedb` takes a 409 for a lost race and tries again, and expects a 400 for what exists already.
    pub(super) fn for_client(self, is_lancedb: bool) -> Self {
        let is_conflict = is_lancedb && self.status == StatusCode::CONFLICT;
        Self { status: if is_conflict { StatusCode::BAD_REQUEST } else { self.status }, ..self }
    }
}

impl From<&Status> for Failure {
    fn from(error: &Status) -> Self {
        let (status, code) = match error.code() {
            Code::Unauthenticated => (StatusCode::UNAUTHORIZED, ErrorCode::Unauthenticated),
            Code::PermissionDenied => (StatusCode::FORBIDDEN, ErrorCode::PermissionDenied),
            Code::NotFound => (StatusCode::NOT_FOUND, ErrorCode::TableNotFound),
            Code::AlreadyExists => (StatusCode::CONFLICT, ErrorCode::TableAlreadyExists),
            Code::InvalidArgument => (StatusCode::BAD_REQUEST, ErrorCode::InvalidInput),
            Code::OutOfRange => (StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::InvalidInput),
            Code::DeadlineExceeded => (StatusCode::REQUEST_TIMEOUT, ErrorCode::ServiceUnavailable),
            Code::Unavailable | Code::FailedPrecondition => {
                (StatusCode::SERVICE_UNAVAILABLE, ErrorCode::ServiceUnavailable)
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, ErrorCode::Internal),
        };
        Self { status, code, message: error.message().to_owned(), is_moved: error.metadata().contains_key(MOVED) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::from(&Status::from(error))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let body = serde_json::json!({ "error": self.message, "code": self.code.as_u32() });
        (self.status, challenge, self.is_moved.then_some([(MOVED, "1")]), Json(body)).into_response()
    }
}
