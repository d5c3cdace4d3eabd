//! SSH into a guest. Nothing listens there: each connection gets an `sshd` of its own, on a command's input and output.
//!
//! The keys are in a directory named for the sandbox, so a fork has neither its source's host key nor its visitors.

use mayfly_protocol::Request;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, Exec, Result, SandboxId, SshKey, limits};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::guest::access::Access;
use crate::guest::exec::OutputEvent;
use crate::service::front::Sandboxes;
use crate::guest::tunnel::{Tunnel, send_all};
use crate::internal::sandbox::as_root;

const SERVER: &str = "/usr/sbin/sshd";
const KEYS: &str = "/run/mayfly/ssh";

/// Takes the server, the directory of all keys, the sandbox's id and a client's key. Prints the host's.
const ADMIT: &str = r#"set -e
[ -x "$1" ] || { echo "the sandbox has no $1: its template needs openssh-server" >&2; exit 1; }
mkdir -p /run/sshd "$2/$3"
cd "$2"
for other in *; do [ "$other" = "$3" ] || rm -rf "$other"; done
cd "$3"
[ -e host.pub ] || flock . sh -c '[ -e host.pub ] || ssh-keygen -q -t ed25519 -N "" -C "" -f host'
grep -qsxF "$4" authorized || echo "$4" >>authorized
cat host.pub"#;

impl Access {
    /// Lets a key in as any user, and gives the host's key.
    pub async fn admit_ssh_key(self, key: &SshKey) -> Result<SshKey> {
        let admit = as_root(["sh", "-c", ADMIT, "admit", SERVER, KEYS, self.entry().id.as_str(), &key.checked()?]);
        let output = self.run(Exec { timeout_seconds: Some(60), ..admit }, None).await?;
        let (exit, said) = output.gather(limits::URL_BYTES).await?;
        let host = SshKey { public_key: said.trim().into() };
        let checked = host.checked().ok().filter(|_| exit.exit_code == 0).map(|public_key| SshKey { public_key });
        checked.ok_or_else(|| Code::Conflict.with(format!("cannot set up SSH: {:.300}", host.public_key)))
    }
}

impl Sandboxes {
    pub async fn ssh(&self, caller: &Caller, id: &SandboxId) -> Result<Tunnel> {
        let access = self.access(caller, id).await?;
        let environment = self.find(caller, id).await?.record().environment(&self.host).await?;
        let variables = self.host.site.env.clone().into_iter().chain(environment.variables);
        let quoted = |(name, value): (String, String)| {
            format!(" \"{}\"", format!("{name}={value}").replace('\\', r"\\").replace('"', "\\\""))
        };
        let variables: String =
            variables.collect::<std::collections::BTreeMap<_, _>>().into_iter().map(quoted).collect();
        let options = [
            format!("HostKey {KEYS}/{id}/host"),
            format!("AuthorizedKeysFile {KEYS}/{id}/authorized"),
            "AuthenticationMethods publickey".into(),
            "Subsystem sftp internal-sftp".into(),
            // With PAM, an account that has no password is not taken for a locked one.
            "UsePAM yes".into(),
            "PrintMotd no".into(),
            // A fork has its source's sessions, and nobody at their other ends.
            "ClientAliveInterval 30".into(),
            "ClientAliveCountMax 4".into(),
        ];
        // The variables are not in its command line, which the API shows.
        let env = [("SSH_VARIABLES".into(), format!("MAYFLY_SANDBOX={id}{variables}"))].into();
        let argv = ["sh", "-c", r#"exec "$0" "$@" "-oSetEnv $SSH_VARIABLES""#, SERVER, "-i", "-f", "/dev/null"]
            .map(String::from)
            .into_iter();
        let server = as_root(argv.chain(options.into_iter().map(|option| format!("-o{option}"))));
        let process = access
            .start(Exec { open_stdin: Some(true), hold: Some(true), env, ..server }, None, Default::default())
            .await?;
        access.log("ssh.opened", json!({})).await;
        let (mut sender, input) =
            access.open(&Request::Input { id: process.id.to_string(), close: true, initial: false }).await?;
        let mut output = access.attach(process.id.clone(), 0, true).await?;

        let closing = self.access(caller, id).await?;
        Ok(Tunnel::new(|client, whole| async move {
            let (from_client, mut to_client) = tokio::io::split(client);
            let _input = input;
            let _hangup = Hangup(Some((closing, process.id)));
            let outward = async {
                loop {
                    match output.next().await? {
                        OutputEvent::Stdout(bytes) => to_client.write_all(&bytes).await.map_err(Error::internal)?,
                        OutputEvent::Stderr(_) => {}
                        OutputEvent::Gap => return Err(Error::internal("some of its output was lost")),
                        OutputEvent::Exit(_) => {
                            whole.cancel();
                            return Ok(());
                        }
                    }
                }
            };
            tokio::select! {
                ended = outward => ended,
                Err(error) = send_all(from_client, &mut sender) => Err(Error::internal(error)),
            }
        }))
    }
}

/// Closes a server's input however its connection ends. What it has started in the background lives on.
struct Hangup(Option<(Access, mayfly_types::ProcessId)>);

impl Drop for Hangup {
    fn drop(&mut self) {
        let (Some((access, process)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) else {
            return;
        };
        runtime.spawn(async move {
            let close = access.input(&process, futures_util::stream::empty(), true);
            if let Ok(Err(error)) = tokio::time::timeout(crate::guest::access::TIMEOUT, close).await {
                tracing::debug!("an SSH server had ended already: {error}");
            }
        });
    }
}
