//! Users and groups, read from the files: a static program has no name service.

use std::{fs, io};

use mayfly_protocol::{Fault, FaultKind};

#[derive(Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

/// Looks up `USER` or `USER:GROUP`, each a name or a number. A number needs no entry.
pub fn look_up(spec: &str) -> Result<Account, Fault> {
    let passwd = read("/etc/passwd")?;
    let groups = read("/etc/group")?;
    resolve(spec, &passwd, &groups)
}

/// The names of users and groups, as they are at one moment. A number that has none stands for itself.
pub struct Names {
    passwd: String,
    groups: String,
}

impl Names {
    pub fn read() -> Result<Self, Fault> {
        Ok(Self { passwd: read("/etc/passwd")?, groups: read("/etc/group")? })
    }

    pub fn user(&self, uid: u32) -> String {
        name_of::<7>(&self.passwd, uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_of::<4>(&self.groups, gid)
    }
}

/// Finds the name for a number in a file whose rows have `N` fields.
fn name_of<const N: usize>(file: &str, number: u32) -> String {
    let number = number.to_string();
    let listed = rows::<N>(file).find(|row| row[2] == number);
    listed.map_or(number, |row| row[0].into())
}

fn read(path: &str) -> Result<String, Fault> {
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(Fault::io(format_args!("read {path}"), error)),
    }
}

/// Gives the lines that have exactly `N` fields.
fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    text.lines().filter_map(|line| line.split(':').collect::<Vec<_>>().try_into().ok())
}

/// Finds a user by name or number, and leaves its groups empty. A number that is not listed makes an account of its own.
fn find_user(user: &str, passwd: &str) -> Option<Account> {
    let account = |name: &str, uid, gid, home: &str, shell: &str| Account {
        name: name.into(),
        uid,
        gid,
        groups: Vec::new(),
        home: home.into(),
        shell: shell.into(),
    };
    for [name, _, uid, gid, _, home, shell] in rows(passwd) {
        if (user == name || user == uid)
            && let Ok(uid) = uid.parse()
            && let Ok(gid) = gid.parse()
        {
            return Some(account(name, uid, gid, home, shell));
        }
    }
    let uid = user.parse().ok().filter(|uid| *uid != u32::MAX)?;
    Some(account(user, uid, uid, "/", "/bin/sh"))
}

/// Finds a group's id by its name or number. A number need not be listed.
fn find_group(group: &str, groups: &str) -> Option<u32> {
    let listed = rows(groups).find_map(|[name, _, gid, _]| (name == group).then_some(gid));
    listed.unwrap_or(group).parse().ok()
}

fn resolve(spec: &str, passwd: &str, groups: &str) -> Result<Account, Fault> {
    let unknown = |what, name| Fault::new(FaultKind::Invalid, format!("the sandbox has no {what} {name:?}"));
    let (user, group) = match spec.split_once(':') {
        Some((user, group)) => (user, Some(group)),
        None => (spec, None),
    };
    let mut account = find_user(user, passwd).ok_or_else(|| unknown("user", user))?;
    if let Some(group) = group {
        account.gid = find_group(group, groups).ok_or_else(|| unknown("group", group))?;
    }
    account.groups.push(account.gid);
    for [_, _, gid, members] in rows(groups) {
        if members.split(',').any(|member| member == account.name)
            && let Ok(gid) = gid.parse()
        {
            account.groups.push(gid);
        }
    }
    Ok(account)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0:root:/root:/bin/bash\nbroken\nuser:x:1000:1001::/home/user:/bin/bash\n";
    const GROUPS: &str = "root:x:0:\nsudo:x:27:other,user\nstaff:x:50:users\n";

    #[test]
    fn names_and_numbers_resolve() {
        let ids = |spec| resolve(spec, PASSWD, GROUPS).map(|account| (account.uid, account.groups, account.home));
        assert_eq!(ids("user"), Ok((1000, vec![1001, 27], "/home/user".into())));
        assert_eq!(ids("1000:staff"), Ok((1000, vec![50, 27], "/home/user".into())));
        assert_eq!(ids("7:8"), Ok((7, vec![8], "/".into())));
        assert!(ids("nobody").unwrap_err().message.contains("no user \"nobody\""));
        assert!(ids("user:wheel").unwrap_err().message.contains("no group \"wheel\""));
    }
}
