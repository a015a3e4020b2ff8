//! The paths, and what every request passes through on its way to one.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::json;
use tokio::sync::Semaphore;

use super::api::{chat, completions, embeddings, messages, rerank, responses, status, tokenize};
use super::error::{ApiError, ApiResult, json_response};
use super::fields::Fields;
use super::options::{ServedModel, ServerOptions};
use super::reply::Task;
use super::{access, body, page};

/// The paths that take a conversation, and so images.
const CONVERSATION_PATHS: [&str; 3] = ["/v1/chat/completions", "/v1/messages", "/v1/responses"];
/// How many requests are parsed, rendered and tokenized at once, each on a thread.
const PARSING_THREADS: usize = 8;

pub struct Shared {
    pub options: ServerOptions,
    pub model: OnceLock<Arc<ServedModel>>,
    /// A request waits here, since the runtime's own queue would keep its body after its client left.
    parsers: Arc<Semaphore>,
    /// Likewise for its turn at the projector.
    projector: Arc<Semaphore>,
    room_for_bodies: Arc<Semaphore>,
}

impl Shared {
    pub fn new(options: ServerOptions) -> Self {
        let [parsers, projector, room_for_bodies] =
            [PARSING_THREADS, 1, body::SHARED_BYTES].map(|permits| Semaphore::new(permits).into());
        Self { options, model: OnceLock::new(), parsers, projector, room_for_bodies }
    }

    fn model(&self) -> ApiResult<Arc<ServedModel>> {
        let model = self.model.get().ok_or(ApiError::unavailable("the model is loading"))?;
        match model.engine.failure() {
            Some(failure) => Err(ApiError::unavailable(failure.to_string())),
            None => Ok(model.clone()),
        }
    }
}

pub fn router(shared: Arc<Shared>) -> Router {
    let refuse = |status, complaint: &'static str| {
        move |request: Request| async move {
            let (method, path) = (request.method(), request.uri().path());
            ApiError::new(status, format!("{method} {path}: {complaint}")).response(path)
        }
    };
    page::router()
        .route("/health", get(health))
        .route("/metrics", report(status::metrics))
        .route("/tokenize", task(tokenize::read))
        .route("/v1/models", report(status::models))
        .route("/v1/models/{*name}", report(status::model))
        .route("/v1/chat/completions", task(chat::read))
        .route("/v1/completions", task(completions::read))
        .route("/v1/embeddings", task(embeddings::read))
        .route("/v1/messages", task(messages::read))
        .route("/v1/messages/count_tokens", task(messages::count_tokens))
        .route("/v1/rerank", task(rerank::read))
        // Where Cohere's present client and llama-server's look for it.
        .route("/v2/rerank", task(rerank::read))
        .route("/rerank", task(rerank::read))
        .route("/v1/responses", task(responses::read))
        .fallback(refuse(StatusCode::NOT_FOUND, "there is no such path"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "wrong method"))
        .layer(middleware::from_fn_with_state(shared.clone(), guard))
        .with_state(shared)
}

/// Refuses foreign sites, and gives the allowed ones their CORS headers.
async fn guard(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let origin = match access::check_site(&shared.options, request.headers()) {
        Ok(Some(origin)) => origin,
        Ok(None) => return next.run(request).await,
        Err(error) => return error.response(request.uri().path()),
    };
    let mut response = if request.method() == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let allowed = asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]);
        (StatusCode::NO_CONTENT, allowed, ()).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    response
}

/// Needs no key, because routers and supervisors have none.
async fn health(State(shared): State<Arc<Shared>>) -> Response {
    match shared.model() {
        Ok(_) => json_response(&json!({"status": "ok"})),
        Err(error) => error.response("/health"),
    }
}

fn report(write: fn(&ServedModel) -> Response) -> MethodRouter<Arc<Shared>> {
    get(move |State(shared): State<Arc<Shared>>, request: Request| async move {
        let model = access::tenant(&shared.options, request.headers()).and_then(|_| shared.model());
        model.map_or_else(|error| error.response(request.uri().path()), |model| write(&model))
    })
}

type Reader = fn(&ServedModel, Fields) -> ApiResult<Task>;

fn task(read: Reader) -> MethodRouter<Arc<Shared>> {
    post(move |State(shared): State<Arc<Shared>>, request: Request| async move {
        let uri = request.uri().clone();
        run(shared, request, read).await.unwrap_or_else(|error| error.response(uri.path()))
    })
}

async fn run(shared: Arc<Shared>, request: Request, read: Reader) -> ApiResult<Response> {
    let tenant = access::tenant(&shared.options, request.headers())?;
    let takes_images = shared.model.get().is_none_or(|model| model.images.is_some())
        && CONVERSATION_PATHS.iter().any(|path| request.uri().path().starts_with(path));
    let limit = if takes_images { body::MAX_BYTES_WITH_IMAGES } else { body::MAX_TEXT_BYTES };
    let (room, timeout) = (&shared.room_for_bodies, shared.options.client_timeout);
    let (body, share) = body::receive(request.into_body(), limit, room, timeout).await?;
    let model = shared.model()?;
    // A long prompt or a grammar takes a while, and the streams of others must not wait for it.
    let permit = shared.parsers.clone().acquire_owned().await;
    let reading = tokio::task::spawn_blocking({
        let model = model.clone();
        move || {
            let _permit = permit;
            read(&model, Fields::parse(&body)?)
        }
    });
    let mut task = reading.await.map_err(|_| {
        ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "bug in vkgraph: reading the request failed",
        )
    })??;
    if let Task::Generate(job, _) = &mut task {
        job.encode_images(&model, tenant, &shared.projector).await?;
    }
    drop(share);
    task.run(model, tenant).await
}
