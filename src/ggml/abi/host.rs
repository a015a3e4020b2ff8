//! The functions of the ggml that has loaded this library.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::sync::OnceLock;

use libloading::Library;
use tracing::Level;
use tracing_subscriber::fmt::MakeWriter;

use super::layout::{self, Buffer, BufferCalls, BufferType, Tensor};

/// ggml changes its structures and its ops' parameters between minor versions, and not always its
/// API's number with them.
const VERSION: &str = "0.27";

pub struct Host {
    pub buffer_init:
        unsafe extern "C" fn(*const BufferType, BufferCalls, usize, usize) -> *mut Buffer,
    pub cpu_buffer_type: extern "C" fn() -> *const BufferType,
    pub cpu_buffer_at: unsafe extern "C" fn(usize, usize) -> *mut Buffer,
    pub allocate: unsafe extern "C" fn(*const BufferType, usize) -> *mut Buffer,
    pub op_desc: extern "C" fn(&Tensor<'_>) -> *const c_char,
    pub type_name: extern "C" fn(c_int) -> *const c_char,
    pub nbytes: extern "C" fn(&Tensor<'_>) -> usize,
    log: unsafe extern "C" fn(c_int, *const c_char, ...),
    _library: Library,
}

static HOST: OnceLock<Result<Host, String>> = OnceLock::new();

/// Finds ggml, and sends the log there. Otherwise it says why not, once.
pub fn connect() -> bool {
    let connect = || {
        // ggml's own log is muted by some programs, and may be out of reach.
        let host = Host::find().inspect_err(|reason| eprintln!("vkgraph: {reason}"))?;
        start_log();
        Ok(host)
    };
    HOST.get_or_init(connect).is_ok()
}

/// Most programs hide ggml's debug lines, so a level in `VKGRAPH_GGML_LOG` goes to stderr instead.
fn start_log() {
    let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    let _ = match std::env::var("VKGRAPH_GGML_LOG").map(|level| level.parse::<Level>()) {
        Ok(level) => {
            format.with_max_level(level.unwrap_or(Level::DEBUG)).with_writer(io::stderr).try_init()
        }
        Err(_) => format.with_max_level(Level::DEBUG).with_writer(Log(layout::LOG_INFO)).try_init(),
    };
}

pub fn host() -> &'static Host {
    HOST.get().and_then(|host| host.as_ref().ok()).expect("ggml calls only what it was given")
}

/// # Safety
///
/// `name` is one of ggml's static strings.
pub unsafe fn text(name: *const c_char) -> &'static str {
    // SAFETY: the caller's promise.
    if name.is_null() { "" } else { unsafe { CStr::from_ptr(name) }.to_str().unwrap_or("") }
}

impl Host {
    fn find() -> Result<Self, String> {
        let library = loaded_ggml().map_err(|error| format!("ggml is not loaded: {error}"))?;
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the function has this type in the version that is served.
                *unsafe { library.get($name.as_bytes()) }.map_err(|_| {
                    format!("this ggml lacks {}; the back end serves ggml {VERSION}", $name)
                })?
            };
        }
        let version: extern "C" fn() -> *const c_char = function!("ggml_version");
        // SAFETY: ggml has made the string.
        let version = unsafe { text(version()) };
        if !version.starts_with(&format!("{VERSION}.")) {
            return Err(format!("this is ggml {version}, and the back end serves only {VERSION}"));
        }
        Ok(Self {
            buffer_init: function!("ggml_backend_buffer_init"),
            cpu_buffer_type: function!("ggml_backend_cpu_buffer_type"),
            cpu_buffer_at: function!("ggml_backend_cpu_buffer_from_ptr"),
            allocate: function!("ggml_backend_buft_alloc_buffer"),
            op_desc: function!("ggml_op_desc"),
            type_name: function!("ggml_type_name"),
            nbytes: function!("ggml_nbytes"),
            log: function!("ggml_log_internal"),
            _library: library,
        })
    }
}

/// Language bindings load ggml without making its symbols global, so it is asked for by name first.
#[cfg(unix)]
fn loaded_ggml() -> Result<Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_LAZY};
    let name = if cfg!(target_os = "macos") { "libggml-base.0.dylib" } else { "libggml-base.so.0" };
    // SAFETY: nothing is loaded, so no initializer runs.
    let library = unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) };
    Ok(library.unwrap_or_else(|_| Library::this()).into())
}

#[cfg(windows)]
fn loaded_ggml() -> Result<Library, libloading::Error> {
    libloading::os::windows::Library::open_already_loaded("ggml-base.dll").map(Library::from)
}

/// ggml's log, at one level.
struct Log(c_int);

impl MakeWriter<'_> for Log {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &tracing::Metadata<'_>) -> Self {
        Self(match *event.level() {
            Level::ERROR => layout::LOG_ERROR,
            Level::WARN => layout::LOG_WARN,
            Level::INFO => layout::LOG_INFO,
            _ => layout::LOG_DEBUG,
        })
    }
}

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let len = line.len().min(c_int::MAX as usize);
        // SAFETY: the arguments suit the format, which reads no more than `len` bytes.
        unsafe { (host().log)(self.0, c"vkgraph: %.*s".as_ptr(), len as c_int, line.as_ptr()) };
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
