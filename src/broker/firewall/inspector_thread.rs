//! Runs the inspector: the broker's second thread, which speaks DNS, TLS and HTTP.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net as blocking;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use agentvm_sys::errors::one_line;
use agentvm_sys::fd;
use anyhow::{Context, Result};
use rustix::event::PollFlags;
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};

use super::approvals::Approvals;
use super::authority::Authority;
use super::control::{self, FirewallReply, FirewallRequest, SecretMessage};
use super::dialer::Dialer;
use super::dns::{self, Resolver};
use super::evaluator::RuleEvaluator;
use super::http::{GuestInput, StreamBudget};
use super::inspector::Inspector;
use super::secret_store::SecretStore;
use super::stream;
use super::turns::TurnSignal;
use crate::broker::packet::{DNS_PORT, Flow};

/// For the last bytes of a guest that has gone to reach the server.
const LINGER: Duration = Duration::from_secs(30);

/// What the event loop passes to the inspector thread: a connection or a DNS query, whose permit
/// bounds how many there are, or the news that a rewind has replaced the guest.
pub enum Job {
    Connection { guest: blocking::UnixStream, peer: SocketAddr, permit: OwnedSemaphorePermit },
    Query { flow: Flow, message: Vec<u8>, permit: OwnedSemaphorePermit },
    ForgetGuest,
}

/// What the inspector thread is started with.
pub struct InspectorConfig {
    pub evaluator: Arc<RuleEvaluator>,
    pub resolver: Resolver,
    pub roots: Vec<CertificateDer<'static>>,
    pub commands: blocking::UnixListener,
    pub secret_reader: Option<blocking::UnixStream>,
    pub snapshotter: Option<blocking::UnixStream>,
    pub socket_relay: Option<blocking::UnixStream>,
    pub inbox: mpsc::UnboundedReceiver<Job>,
}

/// `answer` sends a DNS message to the guest.
pub fn spawn(
    config: InspectorConfig,
    answer: impl Fn(Flow, Vec<u8>) + Clone + Send + 'static,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("agentvm-inspect".into()).spawn(move || {
        if let Err(error) = runtime.block_on(serve(config, answer)) {
            eprintln!("the network broker failed: {}", one_line(&error));
            agentvm_sys::process::exit(1);
        }
    })?;
    Ok(())
}

async fn serve(
    config: InspectorConfig,
    answer: impl Fn(Flow, Vec<u8>) + Clone + Send + 'static,
) -> Result<()> {
    let InspectorConfig {
        evaluator,
        resolver,
        roots,
        commands,
        secret_reader,
        snapshotter,
        socket_relay,
        mut inbox,
    } = config;
    let resolver = Arc::new(resolver);
    let inspector = Arc::new(Inspector {
        dialer: Dialer::new(Arc::clone(&evaluator), Arc::clone(&resolver), roots)?,
        approvals: Approvals::new(Arc::clone(&evaluator)),
        resolver,
        streams: StreamBudget::default(),
        secret_store: SecretStore::default(),
        authority: OnceLock::new(),
        turns: snapshotter.map(TurnSignal::start).transpose()?,
        evaluator,
    });
    if let Some(secret_reader) = secret_reader {
        secret_reader.set_nonblocking(true)?;
        let mut secret_reader = UnixStream::from_std(secret_reader)?;
        while inspector.authority.get().is_none() {
            receive_secret(&inspector, &mut secret_reader)
                .await
                .context("receive from the secret reader")?;
        }
        let inspector = Arc::clone(&inspector);
        tokio::spawn(async move {
            while receive_secret(&inspector, &mut secret_reader).await.is_ok() {}
            log::debug!(
                target: "network", "firewall: the secret reader has ended; withdrawing all secrets"
            );
            // Nobody would tell us that a key has been withdrawn.
            inspector.secret_store.withdraw_all();
        });
    }
    if let Some(relay) = socket_relay {
        relay.set_nonblocking(true)?;
        tokio::spawn(record_sockets(Arc::clone(&inspector), UnixStream::from_std(relay)?));
    }
    commands.set_nonblocking(true)?;
    tokio::spawn(serve_commands(Arc::clone(&inspector), UnixListener::from_std(commands)?));

    while let Some(job) = inbox.recv().await {
        let (inspector, answer) = (Arc::clone(&inspector), answer.clone());
        match job {
            Job::ForgetGuest => tokio::spawn(async move { inspector.approvals.forget_guest() }),
            Job::Query { flow, message, permit } => tokio::spawn(async move {
                if let Some(reply) = dns::answer(&inspector.resolver, &message, dns::UDP_LEN).await
                {
                    answer(flow, reply);
                }
                drop(permit);
            }),
            // A connection that fails is closed, which is all that the guest can be told.
            Job::Connection { guest, peer, permit } => tokio::spawn(async move {
                if let Err(error) = serve_connection(inspector, guest, peer).await {
                    log::debug!(
                        target: "network",
                        "inspector {peer}: the connection ended: {}",
                        one_line(&error),
                    );
                }
                drop(permit);
            }),
        };
    }
    Ok(())
}

/// A silent server must not keep a place for a guest that has gone.
async fn serve_connection(
    inspector: Arc<Inspector>,
    guest: blocking::UnixStream,
    peer: SocketAddr,
) -> Result<()> {
    let watched = UnixStream::from_std(guest.try_clone()?)?;
    let guest = UnixStream::from_std(guest)?;
    if peer.port() == DNS_PORT {
        return dns::serve(&inspector.resolver, guest).await;
    }
    let (end, has_ended) = watch::channel(false);
    let guest_gone = async {
        wait_for_end_of_input(&watched).await?;
        end.send_replace(true);
        // Asked for no event, poll reports only a hang-up in both directions.
        while !fd::ready_within(watched.as_fd(), PollFlags::empty(), Duration::ZERO)? {
            tokio::time::sleep(LINGER).await;
        }
        tokio::time::sleep(LINGER).await;
        Ok(())
    };
    tokio::select! {
        outcome = stream::serve(inspector, guest, GuestInput::new(has_ended), peer) => outcome,
        outcome = guest_gone => outcome,
    }
}

/// Waits for the guest's FIN or reset, even if the bytes before it have not been read.
async fn wait_for_end_of_input(guest: &UnixStream) -> Result<()> {
    while !guest.ready(Interest::READABLE).await?.is_read_closed() {
        // The bytes are another task's to read. This only waits for the next event.
        let _ = guest.try_io(Interest::READABLE, || Err::<(), _>(ErrorKind::WouldBlock.into()));
    }
    Ok(())
}

async fn receive_secret(inspector: &Inspector, secret_reader: &mut UnixStream) -> Result<()> {
    match control::receive(secret_reader).await? {
        SecretMessage::Secret { name, value } => inspector.secret_store.store(name, value),
        SecretMessage::Authority(key) => drop(inspector.authority.set(Authority::from_key(&key)?)),
    }
    Ok(())
}

/// Logs the socket relay's verdicts, and tells it whether each one is in the log.
async fn record_sockets(inspector: Arc<Inspector>, mut relay: UnixStream) -> Result<()> {
    loop {
        let is_logged = inspector.evaluator.append(control::receive(&mut relay).await?).is_ok();
        control::send(&mut relay, &is_logged).await?;
    }
}

async fn serve_commands(inspector: Arc<Inspector>, commands: UnixListener) {
    loop {
        let Ok((mut command, _)) = commands.accept().await else {
            // Out of descriptors, until some connection ends.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let Ok(request) = control::receive(&mut command).await {
            let reply: FirewallReply<Value> =
                handle_request(&inspector, request).map_err(|error| one_line(&error));
            let _ = control::send(&mut command, &reply).await;
        }
    }
}

fn handle_request(inspector: &Inspector, request: FirewallRequest) -> Result<Value> {
    match request {
        FirewallRequest::SetDns(config) => inspector.resolver.configure(config),
        FirewallRequest::SetRuleChanges { changes, fresh } => {
            let evaluator = &inspector.evaluator;
            for change in changes.iter().rev().take(fresh) {
                evaluator.policy.rules.check_change(change, &changes, evaluator.has_authority)?;
            }
            evaluator.set_rule_changes(&changes);
            inspector.approvals.on_rule_change();
        }
        FirewallRequest::ListQuestions => {
            return Ok(serde_json::to_value(inspector.approvals.list())?);
        }
        FirewallRequest::AllowOnce(question) => inspector.approvals.allow_once(&question)?,
    }
    Ok(Value::Null)
}
