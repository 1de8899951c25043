//! The gate's second thread, which speaks DNS, TLS and HTTP.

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
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::authority::Authority;
use super::control::{self, FirewallReply, FirewallRequest, SecretMessage};
use super::dialer::Dialer;
use super::dns::{self, Resolver};
use super::inspector::Gateway;
use super::judge::Judge;
use super::stream;
use super::vault::Vault;
use crate::broker::packet::{DNS_PORT, Flow};

/// For the last bytes of a guest that has gone to reach the server.
const LINGER: Duration = Duration::from_secs(30);

pub enum Job {
    Connection { guest: blocking::UnixStream, peer: SocketAddr, permit: OwnedSemaphorePermit },
    Query { flow: Flow, message: Vec<u8>, permit: OwnedSemaphorePermit },
}

pub struct InspectorConfig {
    pub judge: Arc<Judge>,
    pub resolver: Resolver,
    pub roots: Vec<CertificateDer<'static>>,
    pub commands: blocking::UnixListener,
    pub secret_reader: Option<blocking::UnixStream>,
    pub inbox: mpsc::UnboundedReceiver<Job>,
}

/// `answer` sends a DNS message to the guest.
pub fn spawn(
    parts: InspectorConfig,
    answer: impl Fn(Flow, Vec<u8>) + Clone + Send + 'static,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("agentvm-gateway".into()).spawn(move || {
        if let Err(error) = runtime.block_on(serve(parts, answer)) {
            eprintln!("the network broker failed: {}", one_line(&error));
            agentvm_sys::process::exit(1);
        }
    })?;
    Ok(())
}

async fn serve(
    InspectorConfig { judge, resolver, roots, commands, secret_reader, mut inbox }: InspectorConfig,
    answer: impl Fn(Flow, Vec<u8>) + Clone + Send + 'static,
) -> Result<()> {
    let resolver = Arc::new(resolver);
    let gateway = Arc::new(Gateway {
        dialer: Dialer::new(Arc::clone(&judge), Arc::clone(&resolver), roots)?,
        resolver,
        vault: Vault::default(),
        authority: OnceLock::new(),
        judge,
    });
    if let Some(secret_reader) = secret_reader {
        secret_reader.set_nonblocking(true)?;
        let mut secret_reader = UnixStream::from_std(secret_reader)?;
        while gateway.authority.get().is_none() {
            take_delivery(&gateway, &mut secret_reader).await.context("hear from the keeper")?;
        }
        let gateway = Arc::clone(&gateway);
        tokio::spawn(async move {
            while take_delivery(&gateway, &mut secret_reader).await.is_ok() {}
            // Nobody would tell us that a key has been withdrawn.
            gateway.vault.withdraw_all();
        });
    }
    commands.set_nonblocking(true)?;
    tokio::spawn(take_orders(Arc::clone(&gateway), UnixListener::from_std(commands)?));

    while let Some(job) = inbox.recv().await {
        let (gateway, answer) = (Arc::clone(&gateway), answer.clone());
        match job {
            Job::Query { flow, message, permit } => tokio::spawn(async move {
                if let Some(reply) = dns::answer(&gateway.resolver, &message, dns::UDP_LEN).await {
                    answer(flow, reply);
                }
                drop(permit);
            }),
            // A connection that fails is closed, which is all that the guest can be told.
            Job::Connection { guest, peer, permit } => tokio::spawn(async move {
                let _ = serve_connection(gateway, guest, peer).await;
                drop(permit);
            }),
        };
    }
    Ok(())
}

/// A silent server must not keep a place for a guest that has gone.
async fn serve_connection(
    gateway: Arc<Gateway>,
    guest: blocking::UnixStream,
    peer: SocketAddr,
) -> Result<()> {
    let watched = guest.try_clone()?;
    let guest = UnixStream::from_std(guest)?;
    if peer.port() == DNS_PORT {
        return dns::serve(&gateway.resolver, guest).await;
    }
    let abandonment = async {
        // Asked for no event, poll reports only a hang-up in both directions.
        while !fd::ready_within(watched.as_fd(), PollFlags::empty(), Duration::ZERO)? {
            tokio::time::sleep(LINGER).await;
        }
        tokio::time::sleep(LINGER).await;
        Ok(())
    };
    tokio::select! {
        outcome = stream::serve(gateway, guest, peer) => outcome,
        outcome = abandonment => outcome,
    }
}

async fn take_delivery(gateway: &Gateway, secret_reader: &mut UnixStream) -> Result<()> {
    match control::receive(secret_reader).await? {
        SecretMessage::Secret { name, value } => gateway.vault.store(name, value),
        SecretMessage::Authority(key) => drop(gateway.authority.set(Authority::from_key(&key)?)),
    }
    Ok(())
}

async fn take_orders(gateway: Arc<Gateway>, commands: UnixListener) {
    loop {
        let Ok((mut command, _)) = commands.accept().await else {
            // Out of descriptors, until some connection ends.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let Ok(order) = control::receive(&mut command).await {
            let reply: FirewallReply = obey(&gateway, order).map_err(|error| one_line(&error));
            let _ = control::send(&mut command, &reply).await;
        }
    }
}

fn obey(gateway: &Gateway, order: FirewallRequest) -> Result<()> {
    match order {
        FirewallRequest::SetDns(naming) => gateway.resolver.configure(naming),
        FirewallRequest::SetRuleChanges { changes, fresh } => {
            for change in changes.iter().rev().take(fresh) {
                gateway.judge.policy.rules.check(change, &changes, gateway.judge.has_authority)?;
            }
            gateway.judge.amend(&changes);
        }
    }
    Ok(())
}
