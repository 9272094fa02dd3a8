//! Injected faults: a step fails, or the daemon dies there.

/// A point in an operation's life at which a fault can be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Workspace,
    Quota,
    Cgroup,
    Spawn,
    Confine,
    Observe,
    Inputs,
    Link,
    Go,
    Run,
    /// A live sandbox is about to give out its opening.
    Open,
    Command,
    Receipt,
    Close,
    Reap,
    Collect,
    Commit,
    /// The outputs are on disk, and not yet in the index.
    Persist,
    /// They are in the index, and still have their staged names. Nothing can fail here, but the daemon can die.
    Index,
    RemoveLink,
    RemoveCgroup,
    RemoveWorkspace,
    ReleaseQuota,
    /// A layer or a state has been unpacked or copied, and still has its draft's name.
    Draft,
    /// A layer is in the index, and no image or snapshot has it yet.
    Layer,
    /// All layers of an image or a snapshot are on disk, and it is not yet in the index.
    Publish,
    /// An image or a snapshot has left the index, and its layers have not.
    Forget,
    /// Those layers have left the index too, and their files remain.
    RemoveLayers,
}

#[cfg(feature = "enabled")]
mod enabled {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::{LazyLock, Once};

    use super::Step;

    /// `STEP:fail` or `STEP:kill`, with the step's name in any case, such as `RemoveCgroup:kill`.
    static FAULT: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SANDBOX_SUPERVISOR_FAULT").ok());
    static ARMED: AtomicBool = AtomicBool::new(false);

    pub fn arm() {
        static FIRST_DISPATCH: Once = Once::new();
        FIRST_DISPATCH.call_once(|| ARMED.store(true, Ordering::SeqCst));
    }

    pub fn checkpoint(step: Step) -> anyhow::Result<()> {
        let Some((name, action)) = FAULT.as_deref().and_then(|fault| fault.split_once(':')) else { return Ok(()) };
        let named = name.replace(['-', '_'], "").eq_ignore_ascii_case(&format!("{step:?}"));
        if !named || !ARMED.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        if action == "kill" {
            nix::sys::signal::kill(nix::unistd::getpid(), nix::sys::signal::SIGKILL)?;
        }
        anyhow::bail!("injected fault at {step:?}")
    }
}

/// Called for each dispatch. A fault fires once, and not before the first, so that the daemon can start.
pub fn arm() {
    #[cfg(feature = "enabled")]
    enabled::arm();
}

/// Fails, or kills the daemon, if a test asked for that at this step.
pub fn checkpoint(_step: Step) -> anyhow::Result<()> {
    #[cfg(feature = "enabled")]
    enabled::checkpoint(_step)?;
    Ok(())
}
