// The replies of /v1 that the console reads. scripts/check-console generates `openapi.d.ts` from `mayflyd openapi`.

declare namespace Api {
  type Schemas = import("./openapi").components["schemas"];

  /** A reply has every field. One that the schema lets a request leave out is `null` there. */
  type Reply<T> = T extends object ? { [Field in keyof T]-?: Reply<T[Field]> } : T;

  type Labels = Record<string, string>;
  type Audit = Reply<Schemas["Audit"]>;
  type Build = Reply<Schemas["Build"]>;
  type Check = Reply<Schemas["Check"]>;
  type Credits = Reply<Schemas["Credits"]>;
  type Database = Reply<Schemas["Database"]>;
  type DatabaseBackup = Reply<Schemas["DatabaseBackup"]>;
  type DatabaseDeletion = Reply<Schemas["DatabaseDeletion"]>;
  type Drain = Reply<Schemas["Drain"]>;
  type Durable = Reply<Schemas["Durable"]>;
  /** The schema leaves `detail` open, since each action has fields of its own. */
  type Event = Omit<Reply<Schemas["NamedEvent"]>, "detail"> & { detail: Record<string, unknown> };
  type FleetHost = Reply<Schemas["FleetHost"]>;
  type ExternalResource = Reply<Schemas["ExternalResource"]>;
  type FileInfo = Reply<Schemas["FileInfo"]>;
  type GuestUsage = Reply<Schemas["GuestUsage"]>;
  type Host = Reply<Schemas["HostStatus"]>;
  type Key = Reply<Schemas["Key"]>;
  type Lifecycle = Reply<Schemas["Lifecycle"]>;
  type Me = Reply<Schemas["Me"]>;
  type Metrics = Reply<Schemas["Metrics"]>;
  type Model = Reply<Schemas["Model"]>;
  type Org = Reply<Schemas["Org"]>;
  type Owned = Reply<Schemas["Owned"]>;
  type Person = Reply<Schemas["Person"]>;
  type Port = Reply<Schemas["Port"]>;
  type Quota = Reply<Schemas["Quota"]>;
  type Ready = Reply<Schemas["Ready"]>;
  type Receipt = Reply<Schemas["Receipt"]>;
  type Repair = Reply<Schemas["Repair"]>;
  type Resource = Reply<Schemas["ResourceOutcome"]>;
  type Run = Reply<Schemas["Run"]>;
  /** The schema leaves `data` open, since each type of event has fields of its own. */
  type RunEvent = Reply<Schemas["RunEvent"]> & { data: Record<string, any> };
  type Sandbox = Reply<Schemas["Sandbox"]>;
  type Schedule = Reply<Schemas["Schedule"]>;
  type Snapshot = Reply<Schemas["Snapshot"]>;
  type Spending = Reply<Schemas["Spending"]>;
  type Start = Reply<Schemas["ScheduledStart"]>;
  type Template = Reply<Schemas["Template"]>;
  type Usage = Reply<Schemas["Usage"]>;
  type UsageReport = Reply<Schemas["UsageReport"]>;
  type UsageRow = Reply<Schemas["UsageRow"]>;
  type Workflow = Reply<Schemas["Workflow"]>;
}
