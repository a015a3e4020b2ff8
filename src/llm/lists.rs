//! Embeds or ranks a whole list on an engine, and waits for the results.

use std::collections::VecDeque;
use std::sync::mpsc;

use super::engine::{Engine, Event, Request};
use crate::{Error, Result};

/// How many requests are submitted ahead of the one whose result comes next.
const AHEAD: usize = 256;

impl Engine {
    /// The embedding of each text, in order. The texts share steps, and are taken as they are needed.
    ///
    /// An item is an error where [`Self::submit`] or the request fails. The others go on.
    pub fn embed(
        &self,
        texts: impl IntoIterator<Item = Vec<u32>>,
    ) -> impl Iterator<Item = Result<Vec<f32>>> {
        self.results(texts.into_iter().map(Request::embed), |event| match event {
            Event::Embedding(vector) => Some(vector),
            _ => None,
        })
    }

    /// The score of each pair from `Query::pair`, in order: the log-odds that the document answers
    /// the query. Errors are as in [`Self::embed`].
    pub fn rank(
        &self,
        pairs: impl IntoIterator<Item = Vec<u32>>,
    ) -> impl Iterator<Item = Result<f32>> {
        self.results(pairs.into_iter().map(Request::rank), |event| match event {
            Event::Score(score) => Some(score),
            _ => None,
        })
    }

    fn results<T>(
        &self,
        requests: impl Iterator<Item = Request>,
        pick: fn(Event) -> Option<T>,
    ) -> impl Iterator<Item = Result<T>> {
        let (mut requests, mut open) = (requests.peekable(), VecDeque::new());
        std::iter::from_fn(move || {
            while open.len() < AHEAD
                && let Some(request) = requests.peek()
            {
                let (sender, events) = mpsc::channel();
                match self.submit(request.clone(), move |event| drop(sender.send(event))) {
                    Err(Error::QueueFull) if !open.is_empty() => break,
                    ticket => open.push_back(ticket.map(|ticket| (ticket, events))),
                }
                requests.next();
            }
            Some(open.pop_front()?.and_then(|(_ticket, events)| {
                let mut outcomes = events.iter().filter_map(|event| match event {
                    Event::Failed(error) => Some(Err(error)),
                    event => pick(event).map(Ok),
                });
                outcomes.next().unwrap_or(Err(Error::Cancelled))
            }))
        })
    }
}
