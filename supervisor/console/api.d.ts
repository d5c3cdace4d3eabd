// The replies of /v1 that the console reads. scripts/check-console generates `openapi.d.ts` from `mayflyd openapi`.

declare namespace Api {
  type Schemas = import("./openapi").components["schemas"];

  /** A reply has every field. One that the schema lets a request leave out is `null` there. */
  type Reply<T> = T extends object ? { [Field in keyof T]-?: Reply<T[Field]> } : T;

  type Labels = Record<string, string>;
  type Audit = Reply<Schemas["Audit"]>;
  type Check = Reply<Schemas["Check"]>;
  type Credits = Reply<Schemas["Credits"]>;
  type Drain = Reply<Schemas["Drain"]>;
  type Durable = Reply<Schemas["Durable"]>;
  type FileInfo = Reply<Schemas["FileInfo"]>;
  type GuestUsage = Reply<Schemas["GuestUsage"]>;
  type Host = Reply<Schemas["HostStatus"]>;
  type Key = Reply<Schemas["Key"]>;
  type Me = Reply<Schemas["Me"]>;
  type Metrics = Reply<Schemas["Metrics"]>;
  type Org = Reply<Schemas["Org"]>;
  type Port = Reply<Schemas["Port"]>;
  type Ready = Reply<Schemas["Ready"]>;
  type Receipt = Reply<Schemas["Receipt"]>;
  type Repair = Reply<Schemas["Repair"]>;
  type Resource = Reply<Schemas["ResourceOutcome"]>;
  type Run = Reply<Schemas["Run"]>;
  /** The schema leaves `data` open, since each type of event has fields of its own. */
  type RunEvent = Reply<Schemas["RunEvent"]> & { data: Record<string, any> };
  type Sandbox = Reply<Schemas["Sandbox"]>;
  type Schedule = Reply<Schemas["Schedule"]>;
  type Start = Reply<Schemas["ScheduledStart"]>;
  type Usage = Reply<Schemas["Usage"]>;
  type UsageRow = Reply<Schemas["UsageRow"]>;
}
