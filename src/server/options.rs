//! What a server is given: who may use it, and the model with its defaults.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::llm::{Engine, ImageEncoder, Sampling};
use crate::tokenizer::{ChatOptions, Tokenizer};

/// Where a [`Server`](super::Server) listens, and whom it answers.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// `127.0.0.1:8080` by default. Port 0 takes a free one. Any but loopback needs a key.
    pub address: SocketAddr,
    /// If there are any, a request must have one. Keys share no cached prefix.
    pub api_keys: Vec<String>,
    /// Further names that the `Host` header may have, without a port.
    pub allowed_hosts: Vec<String>,
    /// Web pages that may call the server, such as `https://chat.example.com`.
    pub allowed_origins: Vec<String>,
    /// How long a client may take to send its headers, to send its body, or to read on: 30 s.
    pub client_timeout: Duration,
    /// How long the requests in flight may take once the server stops: 30 s.
    pub drain_timeout: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 8080).into(),
            api_keys: Vec::new(),
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            client_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(30),
        }
    }
}

/// A loaded model, with the settings for whatever a request leaves out.
#[non_exhaustive]
pub struct ServedModel {
    /// The name in `/v1/models` and in answers.
    pub name: String,
    /// Runs the requests.
    pub engine: Engine,
    /// The model's tokenizer and chat template.
    pub tokenizer: Tokenizer,
    /// How tokens are chosen. Its seed is not used.
    pub sampling: Sampling,
    /// The seed of a request without one. By default each gets a random one.
    pub seed: Option<u64>,
    /// What the template is given.
    pub chat: ChatOptions,
    /// Without one, as by default, images are refused. With one, the engine must
    /// [take images](crate::llm::EngineOptions::takes_images).
    pub images: Option<ImageEncoder>,
}

impl ServedModel {
    /// A model with the sampling settings of its file.
    ///
    /// # Errors
    /// Those of [`Sampling::or_from`].
    pub fn new(name: String, engine: Engine, tokenizer: Tokenizer) -> crate::Result<Self> {
        let sampling = Sampling::default().or_from(engine.model().file().metadata())?;
        let chat = ChatOptions::default();
        Ok(Self { name, engine, tokenizer, sampling, seed: None, chat, images: None })
    }
}
