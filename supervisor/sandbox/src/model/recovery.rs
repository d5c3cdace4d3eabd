//! Decides what becomes of a sandbox that an earlier supervisor left.

use mayfly_types::{DATABASE_ID_KIND, Reason, Sandbox, Status};

/// What the ledger and the host say about a sandbox at start-up.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    /// The reason of the ending that the ledger has, if it has one.
    pub recorded_ending: Option<Reason>,
    /// Whether the sandbox is one of a set of forks whose caller never had an answer.
    pub is_in_unanswered_tree: bool,
    pub host_has_rebooted: bool,
    pub vmm_is_running: bool,
    /// Whether the supervisor that last ran in the sandbox's boot of the host set out to hibernate it, and then stopped.
    pub was_left_at_stop: bool,
    /// Whether its last machine's disk is still on record, and on the host.
    pub has_disk: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    IsAdopted,
    StaysHibernated,
    /// Its guest is gone, but it is hibernated with its disk in place, and will boot from that.
    KeepsDisk,
    Ends(Reason),
}

impl Fate {
    pub fn of(sandbox: &Sandbox, evidence: Evidence) -> Self {
        let has_no_guest = evidence.host_has_rebooted || !evidence.vmm_is_running;
        if let Some(reason) = evidence.recorded_ending {
            Self::Ends(reason)
        } else if let Some(purpose) = &sandbox.purpose {
            Self::Ends(reason_for_internal(purpose))
        } else if sandbox.status == Status::Creating || evidence.is_in_unanswered_tree {
            Self::Ends(Reason::CreateInterrupted)
        } else if sandbox.status == Status::Hibernated {
            Self::StaysHibernated
        } else if sandbox.persistent && evidence.was_left_at_stop && evidence.has_disk && has_no_guest {
            Self::KeepsDisk
        } else if evidence.host_has_rebooted {
            Self::Ends(Reason::HostRebooted)
        } else if !evidence.vmm_is_running {
            Self::Ends(Reason::VmmDied)
        } else {
            Self::IsAdopted
        }
    }
}

/// Gives the reason with which an internal sandbox ends. Its purpose is an id, and an id begins with its kind.
pub fn reason_for_internal(purpose: &str) -> Reason {
    if purpose.starts_with("run") {
        Reason::RunEnded
    } else if purpose.starts_with(DATABASE_ID_KIND) {
        Reason::SupervisorStopped
    } else {
        Reason::BuildEnded
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples;

    fn sandbox(status: Status) -> Sandbox {
        Sandbox { status, ..examples::sandbox() }
    }

    fn alive() -> Evidence {
        Evidence { vmm_is_running: true, ..Evidence::default() }
    }

    #[test]
    fn a_running_sandbox_is_adopted_only_with_its_vmm_from_this_boot() {
        let running = sandbox(Status::Running);

        assert_eq!(Fate::of(&running, alive()), Fate::IsAdopted);
        assert_eq!(Fate::of(&running, Evidence::default()), Fate::Ends(Reason::VmmDied));
        assert_eq!(
            Fate::of(&running, Evidence { host_has_rebooted: true, ..alive() }),
            Fate::Ends(Reason::HostRebooted)
        );
    }

    #[test]
    fn a_hibernated_sandbox_outlasts_a_reboot_but_not_its_ending() {
        let hibernated = sandbox(Status::Hibernated);
        let rebooted = Evidence { host_has_rebooted: true, ..Evidence::default() };
        let expired = Evidence { recorded_ending: Some(Reason::Expired), ..rebooted };

        assert_eq!(Fate::of(&hibernated, rebooted), Fate::StaysHibernated);
        assert_eq!(Fate::of(&hibernated, expired), Fate::Ends(Reason::Expired));
    }

    #[test]
    fn only_a_persistent_sandbox_that_a_stop_could_not_hibernate_keeps_its_disk() {
        let persistent = Sandbox { persistent: true, ..sandbox(Status::Running) };
        let rebooted = Evidence { host_has_rebooted: true, has_disk: true, ..Evidence::default() };
        let left = Evidence { was_left_at_stop: true, ..rebooted };
        assert_eq!(Fate::of(&persistent, left), Fate::KeepsDisk);
        assert_eq!(Fate::of(&persistent, rebooted), Fate::Ends(Reason::HostRebooted));
        assert_eq!(Fate::of(&sandbox(Status::Running), left), Fate::Ends(Reason::HostRebooted));
        let still_runs = Evidence { host_has_rebooted: false, vmm_is_running: true, ..left };
        assert_eq!(Fate::of(&persistent, still_runs), Fate::IsAdopted);
    }

    #[test]
    fn a_sandbox_that_no_caller_was_told_of_ends() {
        let interrupted = Fate::Ends(Reason::CreateInterrupted);
        let unanswered = Evidence { is_in_unanswered_tree: true, ..alive() };

        assert_eq!(Fate::of(&sandbox(Status::Creating), alive()), interrupted);
        assert_eq!(Fate::of(&sandbox(Status::Running), unanswered), interrupted);
    }

    #[test]
    fn an_internal_sandbox_ends_with_what_it_worked_for() {
        let internal = |purpose: &str| Sandbox { purpose: Some(purpose.into()), ..sandbox(Status::Running) };

        assert_eq!(Fate::of(&internal("run_1"), alive()), Fate::Ends(Reason::RunEnded));
        assert_eq!(Fate::of(&internal("bake_1"), alive()), Fate::Ends(Reason::BuildEnded));
    }
}
