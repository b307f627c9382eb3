// Shows /openapi.json.
import { call } from "./api.js";
import { byId, element } from "./dom.js";

const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };

function typeOf(schema) {
  const choices = schema.anyOf ?? schema.oneOf;
  if (choices) return [...new Set(choices.filter(({ type }) => type !== "null").map(typeOf))].join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return `[${(schema.prefixItems ?? [schema.items ?? {}]).map(typeOf).join("; ")}]`;
  const bounds = Object.entries(BOUNDS).filter(([name]) => name in schema && Math.abs(schema[name]) < 1e9);
  return [schema.type ?? "any", ...bounds.map(([name, sign]) => `${sign} ${schema[name]}`)].join(", ");
}

function objectIn(schema = {}) {
  return [schema, schema.items, ...(schema.anyOf ?? [])].find((choice) => choice?.properties) ?? {};
}

// A row for each field, followed by those of any object that it holds.
function* rows(schema, prefix = "") {
  for (const [name, field] of Object.entries(schema.properties ?? {})) {
    const facts = [typeOf(field)];
    if (schema.required?.includes(name)) facts.push("required");
    if (field.default != null) facts.push(`default ${JSON.stringify(field.default)}`);
    yield element("tr", "", element("th", "", element("code", "", prefix + name)), element("td", "", facts.join(", ")));
    yield* rows(objectIn(field), `${prefix}${name}.`);
  }
}

function route(path, method, { summary, description = summary, parameters = [], requestBody, responses }) {
  const named = { properties: Object.fromEntries(parameters.map(({ name, schema }) => [name, schema])) };
  const fields = [...rows(named), ...rows(requestBody?.content["application/json"]?.schema ?? {})];
  const reply = [...rows(objectIn(responses[200].content?.["application/json"]?.schema))];
  return element(
    "details",
    "",
    element("summary", "", element("span", `method ${method}`, method), element("code", "", path), element("p", "", description.replaceAll("`", ""))),
    fields.length ? element("table", "", ...fields) : element("p", "", "No fields."),
    ...(reply.length ? [element("p", "", "Reply"), element("table", "", ...reply)] : []),
  );
}

async function show(key) {
  const [problem, unlock] = ["problem", "unlock"].map(byId);
  try {
    const { paths } = await (await call("openapi.json", key)).json();
    const routes = Object.entries(paths).flatMap(([path, methods]) => Object.entries(methods).map((each) => route(path, ...each)));
    byId("routes").replaceChildren(...routes);
    problem.hidden = unlock.hidden = true;
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = false;
    unlock.hidden = error.status !== 401;
  }
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  show(event.target.elements.key.value.trim());
});
show("");
