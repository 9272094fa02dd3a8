//! The names of operations, orgs and runs.

use super::checked_string;

const PATTERN: &str = "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$";

#[doc(hidden)]
pub fn check_id(text: &str) -> Result<(), &'static str> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
    if starts_well && text.len() <= 128 && text.bytes().all(allowed) {
        Ok(())
    } else {
        Err("must match [A-Za-z0-9][A-Za-z0-9._-]{0,127}")
    }
}

checked_string!(
    /// Names an operation within its run.
    OpId, check_id, PATTERN
);
checked_string!(
    /// Names a tenant.
    OrgId, check_id, PATTERN
);
checked_string!(
    /// Names a set of operations that share files, within an org.
    RunId, check_id, PATTERN
);
checked_string!(
    /// The caller's own tag, returned in the result.
    CorrelationId, check_id, PATTERN
);

/// An org and one of its runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct RunKey {
    pub org: OrgId,
    pub run: RunId,
}

impl RunKey {
    pub fn new(org: OrgId, run: RunId) -> Self {
        Self { org, run }
    }
}

/// All that identifies one operation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(not(feature = "server"), non_exhaustive)]
pub struct OpKey {
    pub id: OpId,
    pub run: RunKey,
}

impl OpKey {
    pub fn new(run: RunKey, id: OpId) -> Self {
        Self { id, run }
    }
}
