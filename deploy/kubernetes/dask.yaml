# Dask's HTTP pages ask for no password, so they stay inside their pods.
apiVersion: v1
kind: Service
metadata:
  name: dask-scheduler
spec:
  selector: {app: dask-scheduler}
  ports:
    - {port: 8786, targetPort: tls}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would each get some of the workers
  selector:
    matchLabels: {app: dask-scheduler}
  template:
    metadata:
      labels: {app: dask-scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dask-scheduler
          image: lifestream
          command: [dask, scheduler]
          args:
            - --host=$(POD_IP)
            - --port=8786
            - --protocol=tls
            - --no-dashboard
            - --dashboard-address=127.0.0.1:8787
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          envFrom:
            - configMapRef: {name: settings}
          ports:
            - {name: tls, containerPort: 8786}
          readinessProbe:
            tcpSocket: {port: tls}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: dask-tls, mountPath: /etc/dask-tls, readOnly: true}
      volumes:
        - {name: dask-tls, secret: {secretName: dask-tls}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: dask-worker}
  template:
    metadata:
      labels: {app: dask-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dask-worker
          image: lifestream
          command: [dask, worker]
          args:
            - tls://dask-scheduler:8786
            - --nthreads=2
            - --memory-limit=3500MiB
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: s3}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: dask-tls, mountPath: /etc/dask-tls, readOnly: true}
      volumes:
        - {name: dask-tls, secret: {secretName: dask-tls}}
