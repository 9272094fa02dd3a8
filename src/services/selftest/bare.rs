//! The control run without a sandbox: the same steps, in a plain child. It is for a disposable machine on
//! which the test has made `/selftest/bin` and the folders of `/workspace`, and it removes nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use build_info::PROBE;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use policy::manifest::PROBE_PATH;
use protocol::wire::Dispatch;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::target::Ending;
use super::{INPUT_DECOY, UNLISTED_PATH};

pub fn install() -> Result<()> {
    for path in [PROBE_PATH, UNLISTED_PATH, INPUT_DECOY] {
        fs::write(path, PROBE).with_context(|| format!("a control run needs the folder of {path}"))?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn spawn(dispatch: &Dispatch) -> Result<Child> {
    let argv = &dispatch.operation.exec().context("not an exec_argv")?.argv;
    let mut command = Command::new(&argv[0]);
    command.arg("-\tadopt").args(&argv[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    Ok(command.process_group(0).spawn()?)
}

pub async fn finish(dispatch: &Dispatch) -> Result<Ending> {
    let output = spawn(dispatch)?.wait_with_output().await?;
    Ok(Ending { printed: String::from_utf8_lossy(&output.stdout).into_owned(), result: None })
}

pub struct Waiting {
    child: Child,
    printed: String,
}

impl Waiting {
    pub async fn start(dispatch: &Dispatch) -> Result<Self> {
        let mut child = spawn(dispatch)?;
        let mut output = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut printed = String::new();
        while !printed.ends_with("\tready\n") {
            ensure!(output.read_line(&mut printed).await? > 0, "the probe ended before it was ready: {printed}");
        }
        Ok(Self { child, printed })
    }

    pub async fn end(mut self) -> Result<Ending> {
        killpg(Pid::from_raw(self.child.id().context("it has ended")?.cast_signed()), Signal::SIGKILL)?;
        self.child.wait().await?;
        Ok(Ending { printed: self.printed, result: None })
    }
}
