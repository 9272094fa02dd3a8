//! A refusal as the answer of a server.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::{ApiError, ErrorBody, ErrorCode};

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        ErrorBody::from(self).into_response()
    }
}

impl IntoResponse for ErrorBody {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.error.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, axum::Json(&self)).into_response();
        if matches!(self.error.code, ErrorCode::AtCapacity | ErrorCode::OrgLimit) && !self.error.is_lasting {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
