//! Defines the messages that commands and the secret reader send to the firewall. Neither the
//! monitor nor the machine is on the way.
//!
//! A broker outlives an upgrade of the binary, so their names on the wire must not change.

use std::net::{IpAddr, SocketAddr};

use agentvm_sys::socket::MAX_LEN;
use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::policy::{Question, RuleChange};

/// What a command asks of a running firewall. It is answered with a [`FirewallReply`].
#[derive(Debug, Serialize, Deserialize)]
pub enum FirewallRequest {
    /// Comes once, when the engine has finished the container's network.
    #[serde(rename = "Resolve")]
    SetDns(DnsConfig),
    /// All that the owner has changed in the profile's rules, oldest first. The last
    /// `fresh` of them are new.
    #[serde(rename = "Amend")]
    SetRuleChanges { changes: Vec<RuleChange>, fresh: usize },
    /// Its reply has the open [`Question`]s.
    ListQuestions,
    /// Lets through the requests that wait for this question.
    AllowOnce(Question),
}

/// Gives a command what it asked for, if anything, or says why its request failed.
pub type FirewallReply<T> = Result<T, String>;

/// The name servers and search domains that the firewall resolves names with. None of it is from a
/// file that the guest could have written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DnsConfig {
    /// The engine's, or else the host's.
    pub servers: Vec<SocketAddr>,
    pub search: Vec<String>,
    /// The host, as a bridge network sees it.
    pub gateway: Option<IpAddr>,
}

/// Brings a secret's value or the CA's key from the secret reader to the firewall. It is never
/// answered.
#[derive(Serialize, Deserialize)]
pub enum SecretMessage {
    /// `None` once it can no longer be read.
    Secret { name: String, value: Option<String> },
    /// The CA's key, in PKCS #8. It follows the first value of each secret.
    Authority(Vec<u8>),
}

/// The other end of [`agentvm_sys::socket::send`].
pub(super) async fn receive<T: DeserializeOwned>(socket: &mut UnixStream) -> Result<T> {
    let len = socket.read_u32_le().await?;
    ensure!(len <= MAX_LEN, "a message to the firewall is over {MAX_LEN} bytes");
    let mut json = vec![0; len as usize];
    socket.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

pub(super) async fn send(socket: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(message)?;
    socket.write_u32_le(json.len().try_into()?).await?;
    Ok(socket.write_all(&json).await?)
}
