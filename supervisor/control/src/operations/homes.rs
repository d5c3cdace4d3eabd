//! An organization's home: the host on which its builds, runs, volumes and databases are made, and its schedules fire.

use mayfly_types::{Code, OrgId, Result};

use crate::db::{directory, orders, orgs};
use crate::model::host::Host;
use crate::operations::moves;
use crate::state::control::Control;

pub async fn home(control: &Control, org: &OrgId) -> Result<Host> {
    let db = control.db().await?;
    if let Some(home) = orgs::home(&db, org).await?.filter(|home| home.is_reachable && !home.is_draining) {
        return Ok(home);
    }
    orgs::ensure(&db, org).await?;
    orgs::replace_homes(&db, Some(org)).await?;
    orgs::home(&db, org).await?.ok_or_else(|| Code::NotReady.with("the fleet has no host that is ready"))
}

/// Gives an organization's home once that has every version of its templates, so that their names mean the same there.
pub async fn home_with_templates(control: &Control, org: &OrgId) -> Result<Host> {
    let home = home(control, org).await?;
    home.require_reachable()?;
    let away = directory::templates_away(&control.db().await?, Some(org)).await?;
    for template in away {
        let template = moves::await_upload(control, template).await?;
        moves::move_to(control, &template, &home).await?;
    }
    let subjects = orders::about_templates(&control.db().await?, &home.id, org).await?;
    moves::settle(control, &home, subjects).await?;
    Ok(home)
}

/// Replaces the homes that have gone, and sends each template after its organization.
pub async fn follow_homes(control: &Control) -> Result<()> {
    orgs::replace_homes(&control.db().await?, None).await?;
    let away = directory::templates_away(&control.db().await?, None).await?;
    for template in away.iter().filter(|template| template.is_saved) {
        let home = orgs::home(&control.db().await?, &template.org).await?;
        if let Some(home) = home.filter(|home| home.is_open) {
            moves::move_to(control, template, &home).await?;
        }
    }
    Ok(())
}
