//! The probes, by group.

mod all_allowed;
mod calls;
mod executables;
mod files;
mod hazards;
mod image;
mod live;
mod live_floods;
mod network;
mod processes;
mod resources;

use anyhow::Result;
use clap::ValueEnum;

use super::{Battery, Finding};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Group {
    Files,
    Collection,
    State,
    Neighbours,
    Processes,
    Calls,
    Executables,
    #[value(name = "all_allowed")]
    AllAllowed,
    Image,
    Live,
    Resources,
    Disk,
    Endings,
    Network,
    Evidence,
}

impl Group {
    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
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
            Self::AllAllowed => all_allowed::run(battery).await,
            Self::Image => image::run(battery).await,
            Self::Live => live::run(battery).await,
            Self::Resources => resources::cgroup(battery).await,
            Self::Disk => resources::disk(battery).await,
            Self::Endings => resources::endings(battery).await,
            Self::Network => network::run(battery).await,
            Self::Evidence => processes::forgery(battery).await,
        }
    }
}
