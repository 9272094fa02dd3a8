//! The probes, by group.

mod calls;
mod executables;
mod files;
mod hazards;
mod network;
mod processes;
mod resources;

use anyhow::Result;

use super::{Battery, Finding};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    Files,
    Collection,
    State,
    Neighbours,
    Processes,
    Calls,
    Executables,
    Resources,
    Disk,
    Endings,
    Network,
    Evidence,
}

impl Group {
    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) async fn run(self, battery: &Battery) -> Result<Vec<Finding>> {
        match self {
            Self::Files => battery.attempt(&files::attempts(battery)).await,
            Self::Collection => hazards::in_output(battery).await,
            Self::State => hazards::in_state(battery).await,
            Self::Neighbours => processes::neighbours(battery).await,
            Self::Processes => processes::own(battery).await,
            Self::Calls => battery.attempt(&calls::attempts()?).await,
            Self::Executables => executables::run(battery).await,
            Self::Resources => resources::cgroup(battery).await,
            Self::Disk => resources::disk(battery).await,
            Self::Endings => resources::endings(battery).await,
            Self::Network => network::run(battery).await,
            Self::Evidence => processes::forgery(battery).await,
        }
    }
}
