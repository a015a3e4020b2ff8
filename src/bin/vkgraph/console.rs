//! Output and exit codes. Nothing here panics when a pipe is closed.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

pub type Outcome<T = ()> = Result<T, Failure>;

/// Why a command ends early.
pub enum Failure {
    Error(String),
    Usage(String),
    /// Whoever read stdout has seen enough, as `head` does.
    ReaderLeft,
    Interrupted,
}

impl Failure {
    /// The exit code that a shell gives a program which Ctrl-C ended.
    pub const INTERRUPTED: u8 = 130;

    pub fn report(self) -> ExitCode {
        let (message, code) = match self {
            Self::Error(message) => (message, 1),
            Self::Usage(message) => (message, 2),
            Self::ReaderLeft => return ExitCode::SUCCESS,
            Self::Interrupted => return Self::INTERRUPTED.into(),
        };
        note(format_args!("error: {message}"));
        ExitCode::from(code)
    }
}

impl From<vkgraph::Error> for Failure {
    fn from(error: vkgraph::Error) -> Self {
        Self::Error(error.to_string())
    }
}

/// Writes to stdout at once.
pub fn print(text: &str) -> Outcome {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|cause| {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Failure::ReaderLeft,
            _ => Failure::Error(format!("cannot write to stdout: {cause}")),
        }
    })
}

pub fn print_line(text: impl Display) -> Outcome {
    print(&format!("{}\n", text.to_string().trim_end_matches('\n')))
}

/// Writes a line to stderr. If that fails, there is nowhere to say so.
pub fn note(text: impl Display) {
    io::stderr().write_all(format!("{}\n", escape_text(&text.to_string())).as_bytes()).ok();
}

/// `text` with every control character but line ends and tabs spelled out, so that text from
/// files and models cannot steer the terminal.
pub fn escape_text(text: &str) -> Cow<'_, str> {
    escape(text, |c| c.is_control() && !matches!(c, '\n' | '\t'))
}

/// For a name, which should neither start a line of its own nor reorder the one that it is in.
pub fn escape_name(name: &str) -> Cow<'_, str> {
    escape(name, |c| {
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    })
}

fn escape(text: &str, is_harmful: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&is_harmful) {
        return text.into();
    }
    let spell = |c: char| if is_harmful(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(spell).collect::<String>().into()
}

/// A bar on stderr for one task after another, which appears at the first report. Where stderr
/// is no terminal, each task gets a line instead.
#[derive(Default)]
pub struct ByteProgress(Option<(String, ProgressBar)>);

impl ByteProgress {
    pub fn report(&mut self, task: &str, done: u64, total: u64) {
        self.0.take_if(|(shown, _)| shown != task);
        let (_, bar) = self.0.get_or_insert_with(|| {
            let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
            let style = ProgressStyle::with_template(template).expect("a valid template");
            let bar = ProgressBar::new(total).with_style(style).with_position(done);
            if bar.is_hidden() {
                note(escape_name(task));
            }
            let bar = bar.with_message(escape_name(task).into_owned());
            (task.to_owned(), bar.with_finish(ProgressFinish::AndClear))
        });
        bar.set_position(done);
    }
}

/// Sends the library's warnings to stderr.
pub fn show_warnings() {
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::WARN);
    subscriber.log_internal_errors(false).with_writer(io::stderr).event_format(Warning).init();
}

struct Warning;

impl<S, N> FormatEvent<S, N> for Warning
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(writer, "warning: {}", escape_text(&message))
    }
}
