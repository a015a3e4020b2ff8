//! Receiving a request's body, within the limits on its size and on the memory for all bodies.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, ApiResult};

/// The most that a body may have beside its images.
pub const MAX_TEXT_BYTES: usize = 8 << 20;
/// A conversation brings all its images at each turn, and a photograph has up to 20 MB in base64.
pub const MAX_BYTES_WITH_IMAGES: usize = 128 << 20;
/// For what all bodies together have beyond [`MAX_TEXT_BYTES`].
pub const SHARED_BYTES: usize = 1 << 30;

pub fn too_large(what: &str, limit: usize) -> ApiError {
    let message = format!("{what} is larger than {} MiB", limit >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// The body, and its share of `room`, which has a permit for each byte.
pub async fn receive(
    mut body: Body,
    limit: usize,
    room: &Arc<Semaphore>,
    timeout: Duration,
) -> ApiResult<(Vec<u8>, OwnedSemaphorePermit)> {
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large("the body", limit));
    }
    let take = |bytes: usize| {
        let permit = room.clone().try_acquire_many_owned(bytes as u32);
        permit.map_err(|_| ApiError::unavailable("too many images are waiting; try again later"))
    };
    let receiving = async {
        let (mut bytes, mut share) = (Vec::new(), take(0)?);
        while let Some(frame) = body.frame().await {
            let unreadable = |cause| ApiError::invalid(format!("the body cannot be read: {cause}"));
            let data = frame.map_err(unreadable)?.into_data().unwrap_or_default();
            let len = bytes.len() + data.len();
            if len > limit {
                return Err(too_large("the body", limit));
            }
            share.merge(take(len.saturating_sub(MAX_TEXT_BYTES) - share.num_permits())?);
            bytes.extend_from_slice(&data);
        }
        Ok((bytes, share))
    };
    tokio::time::timeout(timeout, receiving).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {timeout:?}");
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
    })
}
