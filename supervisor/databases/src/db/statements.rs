//! What the supervisor runs in a database. Each role's name here is an id, which has only letters and digits.
//!
//! The role `postgres` owns what the owner makes and what a sandbox leaves, so that a dump names no role of ours.

pub const CHECKPOINT: &str = "CHECKPOINT";
/// Lists the roles whose names are as long as an id.
pub const LIST_ROLES: &str = "SELECT rolname FROM pg_authid WHERE length(rolname) IN (25, 26)";

pub fn create_owner(role: &str) -> String {
    format!("CREATE ROLE {role} LOGIN SUPERUSER; ALTER ROLE {role} SET role = postgres;")
}

/// The role of a sandbox in its own branch.
pub fn create_superuser(role: &str) -> String {
    format!("CREATE ROLE {role} LOGIN SUPERUSER;")
}

/// The role of a sandbox in a database that outlives it.
pub fn create_user(role: &str) -> String {
    format!(
        "CREATE ROLE {role} LOGIN CREATEDB IN ROLE pg_read_all_data, pg_write_all_data;
         GRANT postgres TO {role} WITH INHERIT TRUE, SET FALSE;"
    )
}

pub fn drop_role(role: &str) -> String {
    format!("DROP ROLE IF EXISTS {role}")
}

/// Ends a role's sessions, and waits up to 5 seconds for each.
pub fn end_sessions(role: &str) -> String {
    format!("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{role}'")
}

/// Opens the databases that a role has made and closed. Otherwise what it has in them could not be taken from it.
pub fn open_databases_of(role: &str) -> String {
    format!("UPDATE pg_database SET datallowconn = true WHERE datdba = '{role}'::regrole AND NOT datallowconn")
}

/// Lists the databases in which a role owns something or has a privilege.
pub fn list_databases_of(role: &str) -> String {
    format!(
        "SELECT DISTINCT datname FROM pg_shdepend JOIN pg_database ON pg_database.oid = dbid
         WHERE refobjid = '{role}'::regrole"
    )
}

/// Gives what a role owns to `postgres`, and takes its privileges away.
pub fn disown(role: &str) -> String {
    format!("REASSIGN OWNED BY {role} TO postgres; DROP OWNED BY {role};")
}
