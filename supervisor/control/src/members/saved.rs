//! Lets hosts write to the bucket and read from it, and deletes what nothing needs any more.

use std::time::Duration;

use mayfly_fleet::protocol::calls::{BeginUpload, Borrow, Fetched, Object, Parcel};
use mayfly_types::{Code, OrgId, Result};

use crate::db::connection::{begin, commit};
use crate::db::{attempts, directory, saved};
use crate::state::control::Control;

/// How long a release is remembered, so that a late request cannot make a loan which its host has released.
const RELEASE_MEMORY: Duration = Duration::from_secs(3600);

fn mark_of_release(name: &str) -> String {
    format!("released {name}")
}

fn parcel(control: &Control, org: &OrgId, objects: Vec<Object>) -> Parcel {
    let key_of = |scope: &OrgId| control.vault.derive(&format!("chunks of {scope}"));
    Parcel {
        bucket: control.bucket_access.clone(),
        own_key: key_of(org),
        built_in_key: key_of(&OrgId::system()),
        objects,
    }
}

pub async fn begin_upload(control: &Control, host: &str, upload: BeginUpload) -> Result<Option<Parcel>> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let Some(org) = saved::begin(&db, host, &upload, control.now()).await? else { return Ok(None) };
    let missing = saved::objects(&db, &upload.item, true).await?;
    commit(db).await?;
    Ok(Some(parcel(control, &org, missing)))
}

pub async fn finish_upload(control: &Control, host: &str, item: &str) -> Result<()> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    saved::finish(&db, host, item).await?;
    commit(db).await
}

pub async fn fetch(control: &Control, subject: &str) -> Result<Option<Fetched>> {
    let db = control.db().await?;
    let Some(portable) = directory::portable(&db, &control.vault, subject).await? else { return Ok(None) };
    let name = portable.saved.shared_name();
    if !saved::is_complete(&db, name).await? {
        return Err(Code::BucketFailed.with(format!("not all of {subject} is in the bucket")));
    }
    let parcel = parcel(control, &portable.saved.item.org, saved::objects(&db, name, false).await?);
    Ok(Some(Fetched { portable, parcel }))
}

pub async fn lend(control: &Control, host: &str, request: Borrow) -> Result<Parcel> {
    let gone = || Code::BucketFailed.with(format!("{} is no longer in the fleet's bucket", request.item));
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    saved::lock_loan(&db, &request.loan).await?;
    if attempts::is_single_taken(&db, &mark_of_release(&request.loan)).await? {
        return Err(gone());
    }
    let org = saved::lend(&db, host, &request).await?.ok_or_else(gone)?;
    let objects = saved::objects(&db, &request.loan, false).await?;
    commit(db).await?;
    Ok(parcel(control, &org, objects))
}

/// Releases an item or a loan that its host has finished with.
pub async fn release_for_good(control: &Control, host: &str, name: &str) -> Result<bool> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    saved::lock_loan(&db, name).await?;
    attempts::hold_single(&db, &mark_of_release(name), RELEASE_MEMORY).await?;
    commit(db).await?;
    drop(connection);
    release(control, host, name).await
}

/// Returns once all that only this item needed is confirmed gone from the bucket, and tells whether there was any.
pub async fn release(control: &Control, host: &str, item: &str) -> Result<bool> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let was_there = saved::release(&db, host, item, control.now()).await?;
    commit(db).await?;
    drop(connection);
    let had_garbage = delete_garbage(control, Some(item)).await?;
    Ok(was_there || had_garbage)
}

/// Deletes the garbage that one item has left, or all. Tells whether there was any.
pub async fn delete_garbage(control: &Control, of_item: Option<&str>) -> Result<bool> {
    let mut was_any = false;
    loop {
        let objects = saved::garbage(&control.db().await?, of_item).await?;
        if objects.is_empty() {
            return Ok(was_any);
        }
        control.bucket.delete(objects.clone()).await?;
        saved::forget_garbage(&control.db().await?, &objects).await?;
        was_any = true;
    }
}
