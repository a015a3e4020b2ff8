//! `vkgraph serve`

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use vkgraph::gguf::Metadata;
use vkgraph::llm::{EngineOptions, ImageEncoder, Model, Projector};
use vkgraph::server::{ServedModel, Server, ServerOptions};
use vkgraph::tokenizer::Tokenizer;

use crate::console::{Failure, Outcome, note};
use crate::engine::{self, DraftFlags, EngineFlags};
use crate::flags::{AdapterFlag, DeviceFlags, at_least_one};
use crate::images::ProjectorFlags;
use crate::sampling::SamplingFlags;
use crate::signals;
use crate::source::Source;
use crate::template::TemplateFlags;

/// Serves a model over HTTP, in the APIs of OpenAI and Anthropic
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The address to listen on; any but loopback needs a key
    #[arg(long, value_name = "ADDRESS", value_parser = address, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The port; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = ServerOptions::default().address.port())]
    port: u16,
    /// A key that requests must have; may be repeated, and keys share no cached prefix
    #[arg(long, value_name = "KEY", env = "VKGRAPH_API_KEY", hide_env_values = true)]
    #[arg(value_delimiter = ',')]
    api_key: Vec<String>,
    /// Another name by which clients reach the server; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A web page's origin that may call the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The model's name in answers [default: the last part of MODEL]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    /// The most requests that run at once
    #[arg(long, value_name = "N", value_parser = at_least_one(),
        default_value_t = EngineOptions::default().parallel)]
    parallel: usize,
    /// The most requests that wait; any more get a 503
    #[arg(long, value_name = "N", value_parser = at_least_one(),
        default_value_t = EngineOptions::default().max_queue)]
    max_queue: usize,
    /// How long a client may take to send its headers, to send its body, or to read on
    #[arg(long, value_name = "SECONDS", value_parser = at_least_one(), default_value_t = 30)]
    client_timeout: usize,
    /// Serves text alone, and leaves out the projector that comes with the model
    #[arg(long, conflicts_with_all = ["mmproj", "image_tokens"])]
    no_mmproj: bool,
    #[command(flatten)]
    projector: ProjectorFlags,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        // A bad flag or a port in use should not wait for a download.
        self.sampling.sampling(&Metadata::new())?;
        let server = Server::listen(self.server_options())?;
        note(format_args!("listening on http://{}", server.address()));
        let model = self.load()?;
        let stop = signals::stop_request();
        note(format_args!("ready: {}", model.name));
        Ok(server.serve(model, stop)?)
    }

    fn server_options(&self) -> ServerOptions {
        let mut options = ServerOptions::default();
        options.address = (self.host, self.port).into();
        options.api_keys.clone_from(&self.api_key);
        options.allowed_hosts.clone_from(&self.allow_host);
        options.allowed_origins.clone_from(&self.allow_origin);
        options.client_timeout = Duration::from_secs(self.client_timeout as u64);
        options
    }

    fn load(&self) -> Outcome<ServedModel> {
        let model = self.adapter.apply(Model::open(self.source.gguf_path()?)?)?;
        let mut tokenizer = Tokenizer::from_gguf(model.file())?;
        self.template.apply(&mut tokenizer)?;
        let sampling = self.sampling.sampling(model.file().metadata())?;

        let mut options = self.engine.options(self.parallel);
        options.max_queue = self.max_queue;
        self.drafts.apply(&mut options)?;
        let (projector, device) = (self.projector(&model)?, self.device.open()?);
        let images = projector.map(|it| ImageEncoder::new(&it, &device)).transpose()?;
        options.takes_images = images.is_some();
        let engine = engine::start(&model, &device, &options)?;

        let file_name = self.source.model.file_name().unwrap_or(self.source.model.as_os_str());
        let name = self.alias.clone().unwrap_or_else(|| file_name.to_string_lossy().into_owned());
        let mut served = ServedModel::new(name, engine, tokenizer)?;
        served.sampling = sampling;
        served.seed = self.sampling.seed;
        served.chat = self.template.options();
        served.images = images;
        Ok(served)
    }

    /// A projector that nobody asked for must not keep the model from being served.
    fn projector(&self, model: &Model) -> Outcome<Option<Projector>> {
        if self.no_mmproj || model.is_encoder() && !self.projector.are_given() {
            return Ok(None);
        }
        match self.projector.open(&self.source, model) {
            Err(Failure::Error(cause)) if !self.projector.are_given() => {
                note(format_args!("notice: images will be refused: {cause}"));
                Ok(None)
            }
            outcome => outcome,
        }
    }
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    match text {
        "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
        _ => text.parse().map_err(|_| "expected an IP address or localhost"),
    }
}
