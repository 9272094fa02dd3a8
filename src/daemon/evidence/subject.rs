//! What a result repeats of its dispatch. It holds no argument and no input.

use protocol::wire::{CorrelationId, Digest, Network, OpId, OpKey, OrgId, RunId, RunKey, Submitted};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub id: OpId,
    pub org_id: OrgId,
    pub run_id: RunId,
    pub correlation_id: CorrelationId,
    pub op: String,
    pub profile: String,
    pub network: Network,
    pub dispatch_hash: Digest,
}

impl Subject {
    pub fn of(Submitted { dispatch, hash }: &Submitted) -> Self {
        Self {
            id: dispatch.id.clone(),
            org_id: dispatch.org_id.clone(),
            run_id: dispatch.run_id.clone(),
            correlation_id: dispatch.correlation_id.clone(),
            op: dispatch.operation.name().to_owned(),
            profile: dispatch.operation.profile().to_owned(),
            network: dispatch.network,
            dispatch_hash: hash.clone(),
        }
    }

    pub fn key(&self) -> OpKey {
        OpKey::new(RunKey::new(self.org_id.clone(), self.run_id.clone()), self.id.clone())
    }
}
