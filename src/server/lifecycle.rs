//! Starting and stopping.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::options::{ServedModel, ServerOptions};
use super::routes::Shared;
use super::{connections, routes};
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// An HTTP server on its own thread. Dropping it waits for the requests in flight.
///
/// ```no_run
/// use std::sync::atomic::AtomicBool;
/// use vkgraph::llm::{Engine, EngineOptions, Model};
/// use vkgraph::server::{ServedModel, Server, ServerOptions};
/// use vkgraph::{Device, tokenizer::Tokenizer};
///
/// let server = Server::listen(ServerOptions::default())?;
/// let model = Model::open("model.gguf")?;
/// let engine = Engine::new(&model, &Device::best()?, &EngineOptions::default())?;
/// let served = ServedModel::new("mine".into(), engine, Tokenizer::from_gguf(model.file())?)?;
/// server.serve(served, &AtomicBool::new(false))?;
/// # Ok::<(), vkgraph::Error>(())
/// ```
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    /// Listens at once, so that a port in use is found before a model is loaded. Until
    /// [`Self::serve`] is called, requests get a 503.
    ///
    /// # Errors
    /// If the address is not loopback and there is no key, a key is not printable ASCII, or the
    /// address cannot be bound.
    pub fn listen(options: ServerOptions) -> Result<Self> {
        let wanted = options.address;
        if !wanted.ip().is_loopback() && options.api_keys.is_empty() {
            return Err(Error::Invalid(format!(
                "other machines can reach {wanted}, so listening there needs an API key"
            )));
        }
        let is_key = |key: &String| !key.is_empty() && key.bytes().all(|b| b.is_ascii_graphic());
        if !options.api_keys.iter().all(is_key) {
            let message = "an API key must be printable ASCII without spaces, and not empty";
            return Err(Error::Invalid(message.into()));
        }

        let failed = |cause| Error::Network(format!("cannot listen on {wanted}: {cause}"));
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build();
        let runtime = runtime.map_err(failed)?;
        let listener = runtime.block_on(TcpListener::bind(wanted)).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let shared = Arc::new(Shared::new(options));
        let (stop, stopped) = oneshot::channel();
        let (router, options) = (routes::router(shared.clone()), shared.options.clone());
        let thread = thread::Builder::new()
            .name("vkgraph-http".into())
            .spawn(move || {
                runtime.block_on(connections::accept(listener, router, &options, stopped));
            })
            .map_err(failed)?;
        Ok(Self { address, shared, running: Some((stop, thread)) })
    }

    /// Where it listens, with the port that was chosen.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers with `model` until `stop` is set, and then waits for the requests in flight.
    ///
    /// # Errors
    /// If the engine fails for good, as after a lost device.
    pub fn serve(self, model: ServedModel, stop: &AtomicBool) -> Result<()> {
        let model = self.shared.model.get_or_init(|| Arc::new(model)).clone();
        while !stop.load(Ordering::Relaxed) && model.engine.failure().is_none() {
            thread::sleep(POLL_INTERVAL);
        }
        drop(self);
        model.engine.failure().map_or(Ok(()), Err)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}
