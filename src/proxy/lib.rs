//! The egress proxy: an unprivileged process that serves the listeners which a supervisor hands it.

mod dial;
mod exchange;
mod journal;
mod lookups;
mod relay;
pub mod request;
mod session;

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use config::ProxyConfig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

const WORKERS_MAX: usize = 8;
/// The pause after a failed `accept`, whose usual cause is that no descriptor is left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What all operations share.
struct Proxy {
    config: ProxyConfig,
    upstream: Option<dial::Upstream>,
    connections: Arc<Semaphore>,
    domains: lookups::Domains,
}

impl Proxy {
    fn new(config: ProxyConfig) -> anyhow::Result<Self> {
        let connections = Arc::new(Semaphore::new(config.max_connections));
        Ok(Self { upstream: dial::Upstream::load(&config)?, connections, domains: lookups::Domains::default(), config })
    }
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(socket: &Path, config: ProxyConfig) -> anyhow::Result<()> {
    let proxy = Arc::new(Proxy::new(config)?);
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(WORKERS_MAX);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let outcome = runtime.block_on(accept_supervisors(socket, proxy));
    // A look-up that is under way cannot be interrupted.
    runtime.shutdown_background();
    outcome
}

async fn accept_supervisors(socket: &Path, proxy: Arc<Proxy>) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).ok();
    tracing::info!(socket = %socket.display(), "the egress proxy is ready");
    let mut sessions = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((control, _)) => drop(sessions.spawn(session::serve(control, Arc::clone(&proxy)))),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
            Some(ended) = sessions.join_next() => {
                if let Err(error) = ended.unwrap_or_else(|panic| Err(panic.into())) {
                    tracing::warn!(%error, "a supervisor's connection failed");
                }
            }
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    std::fs::remove_file(socket).ok();
    Ok(())
}

fn bind(socket: &Path) -> anyhow::Result<UnixListener> {
    if let Ok(existing) = std::fs::symlink_metadata(socket) {
        ensure!(existing.file_type().is_socket(), "it exists and is no socket");
        ensure!(std::os::unix::net::UnixStream::connect(socket).is_err(), "another proxy serves it");
        std::fs::remove_file(socket)?;
    } else if let Some(folder) = socket.parent() {
        std::fs::create_dir_all(folder)?;
    }
    // The proxy makes no other file.
    umask(Mode::from_bits_truncate(0o177));
    Ok(UnixListener::bind(socket)?)
}
