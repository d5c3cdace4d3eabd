//! What must be done with a request, by its method and its path.

use mayfly_fleet::protocol::changes::Kind;
use mayfly_tenancy::Need;

/// A call about one sandbox.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Describe,
    Receipt,
    Destroy,
    TakeSnapshot,
    Other,
}

/// A list that is made of those of several hosts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Merged {
    Volumes,
    Databases,
    Builds,
    Runs,
    Files,
    Kept,
    Owned,
    E2bSandboxes,
    E2bVolumes,
}

/// A list that the directory answers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Listed {
    Sandboxes,
    Receipts,
    Snapshots,
    E2bSnapshots,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Report {
    Me,
    Events,
    LatestEvents,
    Usage,
    UsageByPeriod,
    Credits,
    Postings,
}

/// A call about the fleet itself.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation<'a> {
    Metrics,
    Doctor,
    Hosts,
    DrainOfAll,
    DrainAll,
    Drain(&'a str),
    DeclareLost(&'a str),
    Remove(&'a str),
    CreateToken,
    RevokeToken(&'a str),
}

/// A request that needs an API key.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keyed<'a> {
    Create,
    E2bCreate,
    Sandbox(&'a str, Action),
    /// It goes to the host that has the thing, or to the organization's home if none has.
    Stored(Kind, &'a str),
    /// It makes a volume, a database or an imported snapshot, whose name is in its body or its query.
    CreateNamed(Kind),
    Branch(&'a str),
    Shares(&'a str),
    /// E2B's SDKs use the name of a snapshot as that of a template.
    E2bTemplate(&'a str),
    Home,
    HomeWithTemplates,
    /// It changes or reads only definitions, which every host has.
    Definitions,
    AddCredits,
    RemovePerson,
    Merged(Merged),
    Listed(Listed),
    Report(Report),
    Operation(Operation<'a>),
    Audit,
    Repair,
    /// It is about one host, which the request must name. Whoever lacks the right is told that first.
    OneHost(Need),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Route<'a> {
    Keyed(Keyed<'a>),
    Ready,
    Hook(&'a str),
    SignIn(&'a str),
    SignedFile,
    E2bUpload,
    VolumeContent(&'a str),
    /// Any host can check its credentials, or tell that there is no such route.
    Anonymous,
}

impl<'a> Route<'a> {
    pub fn of(method: &str, segments: &[&'a str]) -> Self {
        let keyed = match (method, segments) {
            ("GET", ["readyz"]) => return Self::Ready,
            (_, ["v1", "hooks", id]) => return Self::Hook(id),
            (_, ["sign-in", step, ..]) => return Self::SignIn(step),
            (_, ["files"]) => return Self::SignedFile,
            ("PUT", ["templates", _, "files", _]) => return Self::E2bUpload,
            (_, ["volumecontent", name, ..]) => return Self::VolumeContent(name),
            ("GET", ["metrics"]) => Some(Keyed::Operation(Operation::Metrics)),
            (_, ["v1", rest @ ..]) => Keyed::of_v1(method, rest),
            (_, ["v2" | "v3", rest @ ..] | rest) => Keyed::of_e2b(method, rest),
        };
        keyed.map_or(Self::Anonymous, Self::Keyed)
    }
}

impl<'a> Keyed<'a> {
    fn of_v1(method: &str, segments: &[&'a str]) -> Option<Self> {
        Some(match (method, segments) {
            ("POST", ["sandboxes"]) => Self::Create,
            ("GET", ["sandboxes"]) => Self::Listed(Listed::Sandboxes),
            ("GET", ["sandboxes", id]) => Self::Sandbox(id, Action::Describe),
            ("DELETE", ["sandboxes", id]) => Self::Sandbox(id, Action::Destroy),
            ("GET", ["sandboxes", id, "receipt"]) => Self::Sandbox(id, Action::Receipt),
            ("POST", ["sandboxes", id, "snapshots"]) => Self::Sandbox(id, Action::TakeSnapshot),
            (_, ["sandboxes" | "environments", id, ..]) => Self::Sandbox(id, Action::Other),
            ("GET", ["receipts"]) => Self::Listed(Listed::Receipts),

            ("GET", ["snapshots"]) => Self::Listed(Listed::Snapshots),
            ("POST", ["imports", "snapshot"]) => Self::CreateNamed(Kind::Snapshot),
            (_, ["snapshots", id, ..]) => Self::Stored(Kind::Snapshot, id),
            ("GET", ["volumes"]) => Self::Merged(Merged::Volumes),
            ("POST", ["volumes"] | ["imports", "volume"]) => Self::CreateNamed(Kind::Volume),
            (_, ["volumes", name, ..]) => Self::Stored(Kind::Volume, name),
            ("GET", ["databases"]) => Self::Merged(Merged::Databases),
            ("POST", ["databases"]) => Self::CreateNamed(Kind::Database),
            ("POST", ["databases", id, "clone"]) => Self::Branch(id),
            (_, ["databases", id, ..]) => Self::Stored(Kind::Database, id),
            ("GET", ["kept"]) => Self::Merged(Merged::Kept),
            (_, ["shares", id]) => Self::Shares(id),

            ("GET", ["templates", "builds"]) => Self::Merged(Merged::Builds),
            (_, ["templates", "builds", id, ..]) => Self::Stored(Kind::Build, id),
            ("GET", ["runs"]) => Self::Merged(Merged::Runs),
            (_, ["runs", id, ..]) => Self::Stored(Kind::Run, id),
            ("GET", ["files"]) => Self::Merged(Merged::Files),
            (_, ["files", id]) => Self::Stored(Kind::File, id),
            (_, ["files" | "imports", ..]) => Self::Home,
            (
                _,
                ["templates" | "prebuilds" | "environments" | "repositories" | "runs" | "workflows" | "schedules", ..],
            ) => Self::HomeWithTemplates,

            ("GET", ["me"]) => Self::Report(Report::Me),
            ("GET", ["events"]) => Self::Report(Report::Events),
            ("GET", ["events", "latest"]) => Self::Report(Report::LatestEvents),
            ("GET", ["usage"]) => Self::Report(Report::Usage),
            ("GET", ["usage", "report"]) => Self::Report(Report::UsageByPeriod),
            ("GET", ["credits"]) => Self::Report(Report::Credits),
            ("GET", ["credits", "postings"]) => Self::Report(Report::Postings),
            ("POST", ["credits"]) => Self::AddCredits,
            ("GET", ["people", _, "owned"]) => Self::Merged(Merged::Owned),
            ("DELETE", ["people", _]) => Self::RemovePerson,
            (_, ["orgs" | "people" | "keys" | "identity-provider" | "trust-rules" | "models" | "connections", ..]) => {
                Self::Definitions
            }

            ("GET", ["audit"]) => Self::Audit,
            ("POST", ["audit", "repair"]) => Self::Repair,
            ("GET", ["doctor"]) => Self::Operation(Operation::Doctor),
            ("GET", ["drain"]) => Self::Operation(Operation::DrainOfAll),
            ("PUT", ["drain"]) => Self::Operation(Operation::DrainAll),
            ("GET", ["hosts"]) => Self::Operation(Operation::Hosts),
            ("PUT", ["hosts", name, "drain"]) => Self::Operation(Operation::Drain(name)),
            ("POST", ["hosts", name, "lost"]) => Self::Operation(Operation::DeclareLost(name)),
            ("DELETE", ["hosts", name]) => Self::Operation(Operation::Remove(name)),
            ("POST", ["join-tokens"]) => Self::Operation(Operation::CreateToken),
            ("DELETE", ["join-tokens", id]) => Self::Operation(Operation::RevokeToken(id)),
            ("GET", ["host", "ca"]) => Self::OneHost(Need::Look),
            ("GET", ["host"]) => Self::OneHost(Need::Monitor),
            (_, ["host" | "store" | "backup", ..]) => Self::OneHost(Need::Operate),
            _ => return None,
        })
    }

    fn of_e2b(method: &str, segments: &[&'a str]) -> Option<Self> {
        Some(match (method, segments) {
            ("POST", ["sandboxes"]) => Self::E2bCreate,
            ("GET", ["sandboxes"]) => Self::Merged(Merged::E2bSandboxes),
            ("DELETE", ["sandboxes", id]) => Self::Sandbox(id, Action::Destroy),
            ("POST", ["sandboxes", id, "snapshots"]) => Self::Sandbox(id, Action::TakeSnapshot),
            (_, ["sandboxes", id, ..]) => Self::Sandbox(id, Action::Other),
            ("GET", ["snapshots"]) => Self::Listed(Listed::E2bSnapshots),
            (_, ["templates", "tags"]) => Self::HomeWithTemplates,
            ("DELETE", ["templates", name]) | ("GET", ["templates", "aliases", name]) => Self::E2bTemplate(name),
            (_, ["templates", ..]) => Self::HomeWithTemplates,
            ("GET", ["volumes"]) => Self::Merged(Merged::E2bVolumes),
            ("POST", ["volumes"]) => Self::CreateNamed(Kind::Volume),
            (_, ["volumes", name]) => Self::Stored(Kind::Volume, name),
            (_, ["secrets", ..]) => Self::Definitions,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_route_of_the_api_is_left_to_whichever_host_comes_first() {
        let document = mayfly_api::openapi();
        for (path, operations) in document["paths"].as_object().unwrap() {
            for method in operations.as_object().unwrap().keys() {
                let route = Route::of(&method.to_uppercase(), &Vec::from_iter(path.split('/').skip(1)));
                assert_ne!(route, Route::Anonymous, "{method} {path}");
            }
        }
    }
}
