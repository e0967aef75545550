apiVersion: v1
kind: Service
metadata:
  name: prefect-server
spec:
  selector: {app: prefect-server}
  ports:
    - {port: 4200, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect-server
spec:
  replicas: 1
  strategy: {type: Recreate}  # it migrates the database as it starts
  selector:
    matchLabels: {app: prefect-server}
  template:
    metadata:
      labels: {app: prefect-server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prefect-server
          image: lifestream
          command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: prefect-server}
          ports:
            - {name: http, containerPort: 4200}
          readinessProbe:
            httpGet: {path: /api/health, port: http}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app: prefect-worker}
  template:
    metadata:
      labels: {app: prefect-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: deployments
          image: lifestream
          command: [sh, /opt/lifestream/apply-deployments.sh, /etc/lifestream/lifestream.toml]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: prefect-client}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: prefect-worker
          image: lifestream
          command: [prefect, worker, start, --pool, lifestream, --limit, "2", --install-policy, never]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: prefect-client}
            - secretRef: {name: s3}
          resources:  # flows solve for the model here, which takes a few features² matrices
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/lifestream, readOnly: true}
            - {name: dask-tls, mountPath: /etc/dask-tls, readOnly: true}
      volumes:
        - {name: config, configMap: {name: config}}
        - {name: dask-tls, secret: {secretName: dask-tls}}
