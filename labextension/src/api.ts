import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

/** A session, and the notebook that it belongs to. */
export interface IOwned {
  name: string;
  /** The id of the notebook's kernel. */
  kernel: string;
  /** Its path at the start, or nothing if that is another file by now. */
  notebook: string;
}

export interface ISession extends IOwned {
  identity: string;
  state: string;
  level: string;
  verdict: string;
  brief: string;
  warning: string;
  /** Whether the session ends within two minutes. */
  imminent: boolean;
  /** Rendered and escaped by the server, which draws the notebook's views with the same code. */
  html: string;
  monitor: string;
  line: string;
  cell: number | null;
  /** Or about to be. */
  paused: boolean;
}

/** One that has lately ended by itself. */
export interface IEnded extends IOwned {
  text: string;
}

export interface IOutput {
  title: string;
  parts: { text: string; stream?: string; png?: string }[];
  /** Whether more may come. */
  live: boolean;
}

export interface IListing {
  sessions: ISession[];
  ended: IEnded[];
  problems: string[];
}

export interface ISetup {
  profiles: string[];
  problem: string;
  style: string;
}

/** Jupyter's own connection adds the base URL, the token and the XSRF header. */
export async function request<T>(path: string, method = 'GET'): Promise<T> {
  const settings = ServerConnection.makeSettings();
  const url = URLExt.join(settings.baseUrl, 'hpc-session', path);
  const response = await ServerConnection.makeRequest(url, { method }, settings);
  if (response.status === 404) {
    throw new Error("The Jupyter server has no hpc_session. Install it in the server's environment, and restart.");
  }
  if (!response.ok) {
    throw await ServerConnection.ResponseError.create(response);
  }
  return (await response.json()) as T;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
