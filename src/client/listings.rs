//! The lists of stored runs and of operations.

use protocol::routes;
use protocol::wire::{OpList, OpListOptions, OrgId, RunList, RunListOptions};

use super::{Client, Error};

fn with_query(route: &str, options: &impl serde::Serialize) -> String {
    format!("{route}?{}", serde_urlencoded::to_string(options).expect("the options are plain values"))
}

impl Client {
    /// Every run that holds something. Without `org`: those of all orgs, or at a gateway those of the token's.
    pub async fn runs(&self, org: Option<&OrgId>) -> Result<RunList, Error> {
        let (mut all, mut options) = (RunList::default(), RunListOptions::default());
        options.org = org.cloned();
        loop {
            let page: RunList = self.get(&with_query(routes::RUNS, &options)).await?;
            all.runs.extend(page.runs);
            all.unreachable_hosts.extend(page.unreachable_hosts);
            match page.next {
                None => break,
                next if next > options.after => options.after = next,
                _ => return Err(Error::Protocol("the pages of runs do not advance".to_owned())),
            }
        }
        all.unreachable_hosts.sort();
        all.unreachable_hosts.dedup();
        Ok(all)
    }

    /// The operations that are queued or running, and recent failures. `org` is as for [`Client::runs`].
    pub async fn operations(&self, org: Option<&OrgId>) -> Result<OpList, Error> {
        let mut options = OpListOptions::default();
        options.org = org.cloned();
        self.get(&with_query(routes::OPS, &options)).await
    }
}
