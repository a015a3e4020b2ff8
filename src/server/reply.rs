//! Runs what a request asks for, and sends the result whole or as server-sent events.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value as Json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::answer::{Answer, Submitted, Update};
use super::error::{ApiError, ApiResult, json_response};
use super::job::{Job, random};
use super::options::ServedModel;
use crate::Error;
use crate::llm::{Event, Request};

/// Proxies close a stream that is silent for long, as one is while it waits in the queue.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// How many of a request's texts the engine has at a time, so that a long list leaves room.
const EMBEDDINGS_AT_ONCE: usize = 16;

pub enum Task {
    Done(Json),
    Generate(Box<Job>, Box<dyn Reply>),
    /// The parameter that lists the texts, a request for each, and what writes their embeddings or
    /// scores.
    Pool(&'static str, Vec<Request>, Box<dyn FnOnce(Vec<Vec<f32>>) -> ApiResult<Json> + Send>),
}

/// How one API writes an answer.
pub trait Reply: Send {
    fn whole(&mut self, answer: &Answer) -> Json;
    /// Writes the events for an update, which `answer` already includes.
    fn stream(&mut self, update: &Update, answer: &Answer, events: &mut Events);
    /// Ends a stream that failed.
    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.data(error.in_openai_shape());
    }
}

/// The text of some server-sent events.
#[derive(Default)]
pub struct Events(String);

impl Events {
    pub fn data(&mut self, data: impl Display) {
        write!(self.0, "data: {data}\n\n").expect("a string takes any text");
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: Json) {
        self.0.extend(["event: ", data["type"].as_str().unwrap_or_default(), "\n"]);
        self.data(data);
    }
}

impl Task {
    /// If the client leaves, this future or the response's body is dropped, and with it the
    /// engine's tickets.
    pub async fn run(self, model: Arc<ServedModel>, tenant: u64) -> ApiResult<Response> {
        let whole = match self {
            Self::Done(json) => json,
            Self::Generate(job, reply) if job.is_streamed => {
                let submitted = Submitted::new(&model, *job, tenant)?;
                return Ok(stream_answer(model, submitted, reply));
            }
            Self::Generate(job, mut reply) => {
                let mut updates = Submitted::new(&model, *job, tenant)?.follow(&model);
                while updates.next().await?.is_some() {}
                reply.whole(&updates.answer)
            }
            Self::Pool(key, texts, write) => write(pool(&model, key, &texts, tenant).await?)?,
        };
        Ok(json_response(&whole))
    }
}

fn stream_answer(
    model: Arc<ServedModel>,
    submitted: Submitted,
    mut reply: Box<dyn Reply>,
) -> Response {
    let (sender, mut receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let mut updates = submitted.follow(&model);
        loop {
            let next = tokio::select! {
                next = timeout(KEEP_ALIVE, updates.next()) => next,
                () = sender.closed() => return,
            };
            let mut events = Events::default();
            match &next {
                Ok(Ok(Some(update))) => reply.stream(update, &updates.answer, &mut events),
                Ok(Ok(None)) => return,
                Ok(Err(error)) => reply.fail(error, &mut events),
                Err(_) => events.0 += ": waiting\n\n",
            }
            let has_left = !events.0.is_empty() && sender.send(events.0).await.is_err();
            if has_left || matches!(next, Ok(Err(_))) {
                return;
            }
        }
    });
    let body = stream::poll_fn(move |context| receiver.poll_recv(context));
    let headers =
        [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(body.map(Ok::<_, Infallible>))).into_response()
}

async fn pool(
    model: &ServedModel,
    key: &str,
    texts: &[Request],
    tenant: u64,
) -> ApiResult<Vec<Vec<f32>>> {
    let blame = |error: Error, index: usize| match error {
        Error::QueueFull => error.into(),
        _ => ApiError::from(error).at(&format!("{key}[{index}]")),
    };
    let (mut vectors, mut open) = (Vec::new(), VecDeque::new());
    while vectors.len() < texts.len() {
        for text in texts[vectors.len()..].iter().take(EMBEDDINGS_AT_ONCE).skip(open.len()) {
            let mut request = text.clone();
            request.tenant = tenant;
            let (sender, events) = mpsc::unbounded_channel();
            match model.engine.submit(request, move |event| drop(sender.send(event))) {
                Err(Error::QueueFull) if !open.is_empty() => break,
                Err(error) => return Err(blame(error, vectors.len() + open.len())),
                Ok(ticket) => open.push_back((ticket, events)),
            }
        }
        let (_ticket, mut events) = open.pop_front().expect("a text was submitted");
        loop {
            match events.recv().await.ok_or_else(ApiError::engine_stopped)? {
                Event::Embedding(vector) => vectors.push(vector),
                Event::Score(score) => vectors.push(vec![score]),
                Event::Failed(error) => return Err(blame(error, vectors.len())),
                Event::Finished(_) => break,
                _ => {}
            }
        }
    }
    Ok(vectors)
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:016x}", random(), random())
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
